"""Measurements of memory and speed. `python -m benchmarks` regenerates the tables in docs/benchmarks.md."""
