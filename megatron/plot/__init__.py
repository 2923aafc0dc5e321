"""Draws the curves in runs' metrics files."""
