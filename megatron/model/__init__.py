"""A model as a list of pipe layers."""
