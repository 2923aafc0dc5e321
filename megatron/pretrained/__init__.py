"""Trained models to start from, run or export: our checkpoints and those of other tools."""
