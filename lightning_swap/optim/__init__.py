"""The swap engine. Needs torch alone."""
