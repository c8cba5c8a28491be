"""Benchmarks against peers in the same run. Run them from the repository root: `python -m benchmarks.NAME`."""
