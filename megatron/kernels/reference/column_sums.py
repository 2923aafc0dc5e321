"""Sums over rows, which are the gradients of biases and gains."""

import torch
from torch import Tensor


def add_column_sums(column_sum: Tensor, x: Tensor) -> None:
    """Add up the rows of x [..., column]."""
    column_sum += x.reshape(-1, x.shape[-1]).sum(0, dtype=torch.float32)
