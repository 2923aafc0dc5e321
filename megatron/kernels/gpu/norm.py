"""The forward pass of LayerNorm and RMSNorm, alone or with the residual sum before them."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron.kernels.gpu.dropout import MASK_NUMBERS, NO_MASK, drop_hidden, mask_arguments
from megatron.kernels.gpu.fp8 import NO_CAST, store_cast
from megatron.kernels.gpu.tiles import (
    Tile,
    band_and_columns,
    load_tile,
    load_vector,
    rows_from,
    store_tile,
    whole_rows,
)
from megatron.kernels.philox import Dropout
from megatron.kernels.specs import Cast

#: A kernel's arguments for the residual branch that ends before the norm, if one does.
Branch = tuple[object, ...]


@functools.cache
def held_tile(columns: int, per_thread: int = 16) -> Tile:
    return whole_rows(columns, elements=2048, per_thread=per_thread)


def norm_forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    centre: bool,
    plus_one: bool = False,
    cast: Cast | None = None,
) -> tuple[Tensor, Tensor | None, Tensor]:
    return _forward(x, weight, bias, eps, centre, plus_one, (None, None, None, *NO_MASK), cast)


def norm_forward_and_cast(dtype: torch.dtype, x: Tensor, *args: Any) -> tuple[Any, ...]:
    cast = Cast.empty(x, dtype)
    return *norm_forward(x, *args, cast=cast), cast  # type: ignore[misc]


def dropout_add_norm_forward(
    x: Tensor,
    x_bias: Tensor | None,
    residual: Tensor,
    dropout: Dropout | None,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    centre: bool,
    plus_one: bool = False,
    cast: Cast | None = None,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
    summed = torch.empty_like(residual)
    branch = x, x_bias, summed, *mask_arguments(dropout, x)
    return summed, *_forward(residual, weight, bias, eps, centre, plus_one, branch, cast)


def dropout_add_norm_forward_and_cast(dtype: torch.dtype, x: Tensor, *args: Any) -> tuple[Any, ...]:
    cast = Cast.empty(x, dtype)
    return *dropout_add_norm_forward(x, *args, cast=cast), cast  # type: ignore[misc]


def _forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    centre: bool,
    plus_one: bool,
    branch: Branch,
    cast: Cast | None,
) -> tuple[Tensor, Tensor | None, Tensor]:
    out = torch.empty_like(x, dtype=weight.dtype)
    rstd = x.new_empty(x.shape[:-1], dtype=torch.float32)
    mean = torch.empty_like(rstd) if centre else None
    rows, columns = rstd.numel(), x.shape[-1]
    held_tile(columns).cover(_norm_forward, rows, columns)(
        x,
        weight,
        bias,
        out,
        *(cast or NO_CAST),
        mean,
        rstd,
        rows,
        float(eps),
        *branch,
        plus_one,
        columns,
    )
    return out, mean, rstd


@triton.jit(do_not_specialize=["rows", *MASK_NUMBERS])
def _norm_forward(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    cast_values: tl.tensor,
    cast_scales: tl.tensor,
    means: tl.tensor,
    rstds: tl.tensor,
    rows: int,
    eps: float,
    branch: tl.tensor,
    branch_bias: tl.tensor,
    summed: tl.tensor,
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
    row = rows_from(band * TILE_ROWS, TILE_ROWS)
    centred = load_tile(x, row, column, rows, COLUMNS)
    if branch is not None:
        added = load_tile(branch, row, column, rows, COLUMNS)
        if branch_bias is not None:
            added += load_vector(branch_bias, column, COLUMNS)
        if DROPS:
            shard = rank, ranks, run, cp_rank, cp_ranks
            mask = positions, shard, seed, threshold, first_sample, gain
            added = drop_hidden(added, row, mask, COLUMNS)
        # Backward will see the sum as it is stored.
        centred = (centred + added).to(summed.dtype.element_ty).to(tl.float32)
        store_tile(summed, row, column, rows, COLUMNS, centred)
    if means is not None:
        mean = tl.sum(centred, 1, keep_dims=True) / COLUMNS
        centred = tl.where(column < COLUMNS, centred - mean, 0.0)
    rstd = tl.rsqrt(tl.sum(centred * centred, 1, keep_dims=True) / COLUMNS + eps)
    y = centred * rstd * load_gain(weight, column, PLUS_ONE, COLUMNS)
    if bias is not None:
        y += load_vector(bias, column, COLUMNS)
    store_tile(out, row, column, rows, COLUMNS, y)
    store_cast(cast_values, cast_scales, out, row, column, rows, COLUMNS, y)
    tl.store(rstds + row, rstd, row < rows)
    if means is not None:
        tl.store(means + row, mean, row < rows)


@triton.jit
def load_gain(
    weight: tl.tensor, column: tl.tensor, PLUS_ONE: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    stored = load_vector(weight, column, COLUMNS)
    return stored + 1 if PLUS_ONE else stored
