"""Bias, dropout and the residual sum."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron.kernels.gpu.column_sums import (
    add_band_sums,
    add_column_sums,
    empty_band_sums,
    store_band_sums,
)
from megatron.kernels.gpu.philox import DROPOUT_NUMBERS, dropout_arguments, keep_mask
from megatron.kernels.gpu.tiles import (
    Tile,
    band_and_columns,
    first_column,
    load_tile,
    load_vector,
    rows_from,
    store_tile,
)
from megatron.kernels.philox import Dropout, TokenShard

_FORWARD_TILE = Tile(rows=8, columns=256, warps=4)
_BACKWARD_TILE = Tile(rows=8, columns=256, warps=4)
_BACKWARD_PROGRAMS = 1024
#: The `mask_arguments` of a kernel that drops nothing.
NO_MASK = 0, 0, 0, 0, 0, 0, 0, 0, None, 1.0, False
#: The kernel parameters that must not be specialised on, among those of `mask_arguments`.
MASK_NUMBERS = ["positions", *TokenShard._fields, *DROPOUT_NUMBERS]


def dropout_add_forward(
    x: Tensor, bias: Tensor | None, residual: Tensor | None, dropout: Dropout | None
) -> Tensor:
    samples, positions, columns = x.shape
    rows = samples * positions
    out = torch.empty_like(x if residual is None else residual)
    _FORWARD_TILE.cover(_dropout_add_forward, rows, columns)(
        x, bias, residual, out, rows, *mask_arguments(dropout, x), columns
    )
    return out


def dropout_add_backward(
    grad: Tensor, dropout: Dropout | None, dtype: torch.dtype, bias_sum: Tensor | None
) -> Tensor:
    if dropout is None and grad.dtype == dtype:
        if bias_sum is not None:
            add_column_sums(bias_sum, grad)
        return grad
    samples, positions, columns = grad.shape
    rows = samples * positions
    band_rows = _BACKWARD_TILE.band_rows(rows, columns, _BACKWARD_PROGRAMS)
    grad_x = torch.empty_like(grad, dtype=dtype)
    band_sums = empty_band_sums(bias_sum, rows, band_rows)
    _BACKWARD_TILE.cover(_dropout_add_backward, rows, columns, band_rows)(
        grad, grad_x, band_sums, rows, band_rows, *mask_arguments(dropout, grad), columns
    )
    add_band_sums(bias_sum, band_sums)
    return grad_x


def mask_arguments(dropout: Dropout | None, x: Tensor) -> tuple[object, ...]:
    """A kernel's `positions`, the fields of a `TokenShard`, and then its `dropout_arguments`."""
    if dropout is None:
        return NO_MASK
    return x.shape[1], *dropout.shard, *dropout_arguments(dropout, x)


@triton.jit(do_not_specialize=["rows", *MASK_NUMBERS])
def _dropout_add_forward(
    x: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    rows: int,
    positions: int,
    rank: int,
    ranks: int,
    run: int,
    cp_rank: int,
    cp_ranks: int,
    seed: tl.int64,
    threshold: tl.int64,
    first_sample: tl.tensor,
    gain: float,
    DROPS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    band, column = band_and_columns(COLUMNS, TILE_COLUMNS)
    row = rows_from(band * TILE_ROWS, TILE_ROWS)
    y = load_tile(x, row, column, rows, COLUMNS)
    if residual is not None:
        skip = load_tile(residual, row, column, rows, COLUMNS)
    if bias is not None:
        y += load_vector(bias, column, COLUMNS)
    if DROPS:
        shard = rank, ranks, run, cp_rank, cp_ranks
        mask = positions, shard, seed, threshold, first_sample, gain
        y = drop_hidden(y, row, mask, COLUMNS)
    if residual is not None:
        y += skip
    store_tile(out, row, column, rows, COLUMNS, y)


@triton.jit(do_not_specialize=["rows", "band_rows", *MASK_NUMBERS])
def _dropout_add_backward(
    grad: tl.tensor,
    grad_x: tl.tensor,
    band_sums: tl.tensor,
    rows: int,
    band_rows: int,
    positions: int,
    rank: int,
    ranks: int,
    run: int,
    cp_rank: int,
    cp_ranks: int,
    seed: tl.int64,
    threshold: tl.int64,
    first_sample: tl.tensor,
    gain: float,
    DROPS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    band, column = band_and_columns(COLUMNS, TILE_COLUMNS)
    total = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
    for first in range(band * band_rows, (band + 1) * band_rows, TILE_ROWS):
        row = rows_from(first, TILE_ROWS)
        dx = load_tile(grad, row, column, rows, COLUMNS)
        if DROPS:
            shard = rank, ranks, run, cp_rank, cp_ranks
            mask = positions, shard, seed, threshold, first_sample, gain
            dx = drop_hidden(dx, row, mask, COLUMNS)
        store_tile(grad_x, row, column, rows, COLUMNS, dx)
        total += dx
    store_band_sums(band_sums, band, column, COLUMNS, total)


@triton.jit
def drop_hidden(x: tl.tensor, row: tl.tensor, mask: tl.tuple, COLUMNS: tl.constexpr) -> tl.tensor:
    """Dropout of this program's tile of hidden states. `mask` has the `mask_arguments`."""
    positions, shard, seed, threshold, first_sample, gain = mask
    rank, ranks, run, cp_rank, cp_ranks = shard
    token, length = (row // run * ranks + rank) * run + row % run, positions * ranks
    place, chunk = token % length, length // 2
    position = place + chunk * tl.where(place < chunk, cp_rank, 2 * cp_ranks - 2 - cp_rank)
    sample, first = tl.load(first_sample) + token // length, first_column(COLUMNS, x.shape[1])
    keep = keep_mask(seed, threshold, sample, 0, position, first, x.shape[1])
    return tl.where(keep, x * gain, 0.0)
