"""Flat buckets, ZeRO, update rules, loss scale and learning rate."""
