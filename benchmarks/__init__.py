"""Measurements and checks against peers. Run one with `python -m benchmarks.NAME`."""
