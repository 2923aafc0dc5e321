"""Sums over rows, which are the gradients of biases and gains."""

import math

import torch
from torch import Tensor

from megatron.kernels.heap import allocate
from megatron.kernels.native import expect, launch

# A sum is split into chunks by its size alone, so the thread count cannot change its rounding.
_ROWS_A_CHUNK = 32
_MOST_CHUNKS = 256


def add_column_sums(column_sum: Tensor, x: Tensor) -> None:
    x = x.contiguous()
    rows, columns = as_matrix(x)
    expect((columns,), column_sum)
    launch("add_column_sums", column_sum, x, rows, columns, *partials_for(x, rows, columns))


def as_matrix(x: Tensor) -> tuple[int, int]:
    expect(x.shape, x)
    return math.prod(x.shape[:-1]), x.shape[-1]


def chunk_count(size: int, chunk_size: int) -> int:
    return min(max(size // chunk_size, 1), _MOST_CHUNKS)


def partials_for(
    like: Tensor, rows: int, columns: int, wanted: bool = True
) -> tuple[Tensor | None, int]:
    """Room for the column sums of each chunk of rows, and the number of chunks."""
    chunks = chunk_count(rows, _ROWS_A_CHUNK)
    return allocate(like, (chunks, columns), torch.float32) if wanted else None, chunks
