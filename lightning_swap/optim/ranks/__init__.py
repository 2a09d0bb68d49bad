"""Sharing the work among ranks."""
