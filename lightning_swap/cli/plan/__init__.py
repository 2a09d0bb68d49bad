"""`lightning-swap plan`: will it fit, and how?"""
