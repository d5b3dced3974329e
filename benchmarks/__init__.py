"""Measurements of kvtier. Each module runs as `python -m benchmarks.NAME`."""
