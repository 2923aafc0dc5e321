"""Frozen settings, and the flags generated from them. Nothing here imports torch."""
