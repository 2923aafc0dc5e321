"""Causal self-attention: one autograd function, and the kernels that can serve it."""
