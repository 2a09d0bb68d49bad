"""Lightning strategies and their checkpoint I/O."""
