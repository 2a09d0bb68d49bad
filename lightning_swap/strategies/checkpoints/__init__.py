"""Checkpoint files: their format, and how they are streamed."""
