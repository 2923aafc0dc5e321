"""Choosing experts, and moving rows to and from them. C++ checks what the indexes hold."""

import torch
from torch import Tensor

from megatron.kernels.cpu.column_sums import as_matrix
from megatron.kernels.heap import allocate
from megatron.kernels.native import FLOAT32, INT32, expect, launch


def top_k(scores: Tensor, count: int) -> Tensor:
    scores = scores.contiguous()
    expect(scores.shape, scores, dtypes=FLOAT32)
    rows, columns = as_matrix(scores)
    if not 0 <= count <= columns:
        raise ValueError(f"cannot choose {count} of {columns}")
    best = scores.new_empty((*scores.shape[:-1], count), dtype=torch.int64)
    launch("top_k", best, scores, rows, columns, count)
    return best


def sort_by_expert(choices: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    choices = choices.contiguous()
    expect(choices.shape, choices, dtypes=(torch.int64,))
    places = torch.empty_like(choices, dtype=torch.int32)
    ends = places.new_empty(experts)
    launch("sort_by_expert", places, ends, choices, choices.numel(), experts)
    return places, ends


def spread_rows(x: Tensor, places: Tensor) -> Tensor:
    tokens, choices, columns = sizes = _sizes(places, None, x)
    expect((tokens, columns), x)
    rows = allocate(x, (tokens * choices, columns))
    launch("spread_rows", rows, x, places, *sizes)
    return rows


def sum_rows(rows: Tensor, places: Tensor, weights: Tensor | None) -> Tensor:
    tokens, choices, columns = sizes = _sizes(places, weights, rows)
    expect((tokens * choices, columns), rows)
    out = allocate(rows, (tokens, columns))
    launch("sum_rows", out, rows, places, weights, *sizes)
    return out


def sum_rows_backward(
    grad: Tensor, rows: Tensor, places: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    tokens, choices, columns = sizes = _sizes(places, weights, rows)
    expect((tokens * choices, columns), rows)
    expect((tokens, columns), grad)
    grads = allocate(rows), torch.empty_like(weights)
    launch("sum_rows_backward", *grads, grad, rows, places, weights, *sizes)
    return grads


def _sizes(places: Tensor, weights: Tensor | None, moved: Tensor) -> tuple[int, int, int]:
    tokens, choices = places.shape
    expect(places.shape, places, dtypes=INT32)
    expect(places.shape, weights, dtypes=FLOAT32)
    return tokens, choices, moved.shape[-1]
