"""The backward pass of LayerNorm and RMSNorm, alone or with the residual sum before them."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron.kernels.gpu.column_sums import add_band_sums, empty_band_sums, store_band_sums
from megatron.kernels.gpu.dropout import MASK_NUMBERS, NO_MASK, drop_hidden, mask_arguments
from megatron.kernels.gpu.fp8 import NO_CAST, cast_rows, store_cast
from megatron.kernels.gpu.norm import Branch, held_tile, load_gain
from megatron.kernels.gpu.tiles import (
    Tile,
    band_and_columns,
    load_tile,
    load_vector,
    rows_from,
    store_tile,
)
from megatron.kernels.philox import Dropout
from megatron.kernels.specs import Cast

#: Backward keeps five values a column in registers. Wider rows than this take two passes.
_WIDEST_HELD_ROW = 8192
_WIDE_TILE = Tile(rows=2, columns=1024, warps=4)
#: The registers of an H100's 132 multiprocessors hold so much, and more programs would queue.
#: It is the same for all cards, since it sets the order of sums in which replicas must agree.
_ELEMENTS_AT_ONCE = 132 * 8192


def norm_backward(
    grad: Tensor,
    grad_skip: Tensor | None,
    x: Tensor,
    weight: Tensor,
    mean: Tensor | None,
    rstd: Tensor,
    weight_sum: Tensor,
    bias_sum: Tensor | None,
    plus_one: bool = False,
) -> Tensor:
    inputs, sums = (grad, x, weight, mean, rstd), (weight_sum, bias_sum, None)
    return _backward(inputs, grad_skip, sums, plus_one, (None, *NO_CAST, *NO_MASK))


def dropout_add_norm_backward(
    grad: Tensor,
    grad_skip: Tensor,
    summed: Tensor,
    weight: Tensor,
    mean: Tensor | None,
    rstd: Tensor,
    weight_sum: Tensor,
    bias_sum: Tensor | None,
    dropout: Dropout | None,
    dtype: torch.dtype,
    x_bias_sum: Tensor | None,
    plus_one: bool = False,
    cast: Cast | None = None,
) -> tuple[Tensor, Tensor]:
    is_own = dropout is not None or dtype != summed.dtype
    grad_x = torch.empty_like(summed, dtype=dtype) if is_own else None
    inputs, sums = (grad, summed, weight, mean, rstd), (weight_sum, bias_sum, x_bias_sum)
    branch = grad_x, *(cast or NO_CAST), *mask_arguments(dropout, summed)
    grad_summed = _backward(inputs, grad_skip, sums, plus_one, branch)
    return grad_summed, grad_summed if grad_x is None else grad_x


def dropout_add_norm_backward_and_cast(
    dtype: torch.dtype, grad: Tensor, *args: Any
) -> tuple[Any, ...]:
    cast = Cast.empty(grad, dtype) if grad.shape[-1] <= _WIDEST_HELD_ROW else None
    grad_summed, grad_x = dropout_add_norm_backward(grad, *args, cast=cast)  # type: ignore[misc]
    return grad_summed, grad_x, cast or cast_rows(grad_x, dtype)


def _backward(
    inputs: tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor],
    grad_skip: Tensor | None,
    sums: tuple[Tensor | None, ...],
    plus_one: bool,
    branch: Branch,
) -> Tensor:
    _, x, _, _, rstd = inputs
    rows, columns, drops = rstd.numel(), x.shape[-1], branch[-1]
    if columns <= _WIDEST_HELD_ROW:
        # With dropout's registers on top, a tile fits only if fewer threads share it.
        tile, row_sums = held_tile(columns, per_thread=32 if drops else 16), None
    else:
        tile, row_sums = _WIDE_TILE, rstd.new_empty(rows, 2)
        tile.cover(_sum_wide_rows, rows, 1)(*inputs, row_sums, rows, plus_one, columns)
    band_rows = tile.band_rows(rows, columns, _ELEMENTS_AT_ONCE // (tile.rows * tile.columns))
    grad_x, bands = torch.empty_like(x), [empty_band_sums(each, rows, band_rows) for each in sums]
    tile.cover(_norm_backward, rows, columns, band_rows)(
        *inputs, row_sums, grad_skip, grad_x, *bands, rows, band_rows, *branch, plus_one, columns
    )
    for total, band_sums in zip(sums, bands, strict=True):
        add_band_sums(total, band_sums)
    return grad_x


@triton.jit(do_not_specialize=["rows", "band_rows", *MASK_NUMBERS])
def _norm_backward(
    grad: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    means: tl.tensor,
    rstds: tl.tensor,
    row_sums: tl.tensor,
    grad_skip: tl.tensor,
    grad_x: tl.tensor,
    weight_bands: tl.tensor,
    bias_bands: tl.tensor,
    branch_bias_bands: tl.tensor,
    rows: int,
    band_rows: int,
    grad_branch: tl.tensor,
    cast_values: tl.tensor,
    cast_scales: tl.tensor,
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
    PLUS_ONE: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    band, column = band_and_columns(COLUMNS, TILE_COLUMNS)
    scale = load_gain(weight, column, PLUS_ONE, COLUMNS)
    weight_total = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
    bias_total, branch_total = weight_total, weight_total
    for first in range(band * band_rows, (band + 1) * band_rows, TILE_ROWS):
        row = rows_from(first, TILE_ROWS)
        dy = load_tile(grad, row, column, rows, COLUMNS)
        # Asked for before the row sums, so that all three reads are in flight together.
        skip = 0.0 if grad_skip is None else load_tile(grad_skip, row, column, rows, COLUMNS)
        normed, rstd = _normed(x, means, rstds, row, column, rows, COLUMNS)
        weight_total += dy * normed
        bias_total += dy
        scaled = dy * scale
        if row_sums is None:
            along_normed = tl.sum(scaled * normed, 1, keep_dims=True)
            along_ones = tl.sum(scaled, 1, keep_dims=True)
        else:
            along_normed = load_vector(row_sums, 2 * row, 2 * rows)
            along_ones = load_vector(row_sums, 2 * row + 1, 2 * rows)
        dx = scaled - normed * (along_normed / COLUMNS)
        if means is not None:
            dx -= along_ones / COLUMNS
        dx = (dx * rstd + skip).to(grad_x.dtype.element_ty).to(tl.float32)
        store_tile(grad_x, row, column, rows, COLUMNS, dx)
        if DROPS:
            shard = rank, ranks, run, cp_rank, cp_ranks
            mask = positions, shard, seed, threshold, first_sample, gain
            dx = drop_hidden(dx, row, mask, COLUMNS)
        if grad_branch is not None:
            store_tile(grad_branch, row, column, rows, COLUMNS, dx)
        rounding = grad_x if grad_branch is None else grad_branch
        store_cast(cast_values, cast_scales, rounding, row, column, rows, COLUMNS, dx)
        branch_total += dx
    store_band_sums(weight_bands, band, column, COLUMNS, weight_total)
    store_band_sums(bias_bands, band, column, COLUMNS, bias_total)
    store_band_sums(branch_bias_bands, band, column, COLUMNS, branch_total)


@triton.jit(do_not_specialize=["rows"])
def _sum_wide_rows(
    grad: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    means: tl.tensor,
    rstds: tl.tensor,
    row_sums: tl.tensor,
    rows: int,
    PLUS_ONE: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    row = rows_from(tl.program_id(0) * TILE_ROWS, TILE_ROWS)
    along_normed = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
    along_ones = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
    for first in range(0, COLUMNS, TILE_COLUMNS):
        column = first + tl.arange(0, TILE_COLUMNS)[None, :]
        scale = load_gain(weight, column, PLUS_ONE, COLUMNS)
        scaled = load_tile(grad, row, column, rows, COLUMNS) * scale
        along_normed += scaled * _normed(x, means, rstds, row, column, rows, COLUMNS)[0]
        along_ones += scaled
    tl.store(row_sums + 2 * row, tl.sum(along_normed, 1, keep_dims=True), row < rows)
    tl.store(row_sums + 2 * row + 1, tl.sum(along_ones, 1, keep_dims=True), row < rows)


@triton.jit
def _normed(
    x: tl.tensor,
    means: tl.tensor,
    rstds: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    rows: tl.tensor,
    COLUMNS: tl.constexpr,
) -> Any:
    centred = load_tile(x, row, column, rows, COLUMNS)
    if means is not None:
        centred -= load_vector(means, row, rows)
    rstd = load_vector(rstds, row, rows)
    return centred * rstd, rstd
