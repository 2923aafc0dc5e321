"""Whole training steps, ours beside each peer's. Run `python -m benchmarks.training --help`."""
