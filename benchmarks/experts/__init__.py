"""Mixtures of experts, ours beside the peers'. Run `python -m benchmarks.experts --help`."""
