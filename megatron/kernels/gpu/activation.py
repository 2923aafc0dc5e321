"""The MLP's bias and nonlinearity."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron.kernels.gpu.column_sums import add_band_sums, empty_band_sums, store_band_sums
from megatron.kernels.gpu.fp8 import NO_CAST, cast_rows, store_cast
from megatron.kernels.gpu.tiles import (
    Tile,
    band_and_columns,
    load_tile,
    load_vector,
    rows_from,
    store_tile,
    whole_rows,
)
from megatron.kernels.specs import Activation, Cast

_FORWARD_TILE = Tile(rows=8, columns=256, warps=4)
_BACKWARD_TILE = Tile(rows=16, columns=256, warps=4)
#: The programs of a backward pass that sums a bias's gradient.
_BACKWARD_PROGRAMS, _CASTING_PROGRAMS = 1024, 512
#: A cast needs whole rows in registers. Wider ones are cast by a launch of their own.
_WIDEST_CAST_ROW, _WIDEST_WITH_BIAS = 32768, 8192


def activation_forward(x: Tensor, bias: Tensor | None, activation: Activation) -> Tensor:
    return _forward(x, bias, activation, _FORWARD_TILE, None)[0]


def activation_forward_and_cast(
    dtype: torch.dtype, x: Tensor, bias: Tensor | None, activation: Activation
) -> tuple[Tensor, Cast]:
    tile = _casting_tile(x.shape[-1], _WIDEST_CAST_ROW)
    out, cast = _forward(x, bias, activation, tile or _FORWARD_TILE, dtype if tile else None)
    return out, cast or cast_rows(out, dtype)


def activation_backward(
    grad: Tensor, x: Tensor, bias: Tensor | None, activation: Activation, bias_sum: Tensor | None
) -> Tensor:
    return _backward(grad, x, bias, activation, bias_sum, _BACKWARD_TILE, None)


def activation_backward_and_cast(
    dtype: torch.dtype,
    grad: Tensor,
    x: Tensor,
    bias: Tensor | None,
    activation: Activation,
    bias_sum: Tensor | None,
) -> tuple[Tensor, Cast]:
    tile = _casting_tile(x.shape[-1], _WIDEST_CAST_ROW if bias is None else _WIDEST_WITH_BIAS)
    cast = Cast.empty(x, dtype) if tile else None
    grad_x = _backward(grad, x, bias, activation, bias_sum, tile or _BACKWARD_TILE, cast)
    return grad_x, cast or cast_rows(grad_x, dtype)


@functools.cache
def _casting_tile(columns: int, widest: int) -> Tile | None:
    return whole_rows(columns, elements=2048, per_thread=16) if columns <= widest else None


def _forward(
    x: Tensor, bias: Tensor | None, activation: Activation, tile: Tile, dtype: torch.dtype | None
) -> tuple[Tensor, Cast | None]:
    *leading, columns = x.shape
    rows = x.numel() // columns
    out = x.new_empty(*leading, columns // 2 if activation.gated else columns)
    cast = Cast.empty(out, dtype) if dtype else None
    tile.cover(_activation_forward, rows, columns)(
        x, bias, out, *(cast or NO_CAST), rows, activation.function, activation.gated, columns
    )
    return out, cast


def _backward(
    grad: Tensor,
    x: Tensor,
    bias: Tensor | None,
    activation: Activation,
    bias_sum: Tensor | None,
    tile: Tile,
    cast: Cast | None,
) -> Tensor:
    columns = x.shape[-1]
    rows = x.numel() // columns
    programs = _CASTING_PROGRAMS if cast else _BACKWARD_PROGRAMS
    band_rows = tile.rows if bias_sum is None else tile.band_rows(rows, columns, programs)
    grad_x, band_sums = torch.empty_like(x), empty_band_sums(bias_sum, rows, band_rows)
    tile.cover(_activation_backward, rows, columns, band_rows)(
        grad, x, bias, grad_x, *(cast or NO_CAST), band_sums, rows, band_rows, *activation, columns
    )
    add_band_sums(bias_sum, band_sums)
    return grad_x


@triton.jit(do_not_specialize=["rows"])
def _activation_forward(
    x: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    cast_values: tl.tensor,
    cast_scales: tl.tensor,
    rows: int,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    band, column = band_and_columns(COLUMNS, TILE_COLUMNS)
    row = rows_from(band * TILE_ROWS, TILE_ROWS)
    z = load_tile(x, row, column, rows, COLUMNS)
    if bias is not None:
        z += load_vector(bias, column, COLUMNS)
    if GATED:
        _, pair = band_and_columns(COLUMNS // 2, TILE_COLUMNS // 2)
        gate, up = tl.split(z.reshape(TILE_ROWS, TILE_COLUMNS // 2, 2))
        y = _value_and_slope(gate, FUNCTION)[0] * up
        store_tile(out, row, pair, rows, COLUMNS // 2, y)
        store_cast(cast_values, cast_scales, out, row, pair, rows, COLUMNS // 2, y)
    else:
        y = _value_and_slope(z, FUNCTION)[0]
        store_tile(out, row, column, rows, COLUMNS, y)
        store_cast(cast_values, cast_scales, out, row, column, rows, COLUMNS, y)


@triton.jit(do_not_specialize=["rows", "band_rows"])
def _activation_backward(
    grad: tl.tensor,
    x: tl.tensor,
    bias: tl.tensor,
    grad_x: tl.tensor,
    cast_values: tl.tensor,
    cast_scales: tl.tensor,
    band_sums: tl.tensor,
    rows: int,
    band_rows: int,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    band, column = band_and_columns(COLUMNS, TILE_COLUMNS)
    shift = 0.0 if bias is None else load_vector(bias, column, COLUMNS)
    total = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
    for first in range(band * band_rows, (band + 1) * band_rows, TILE_ROWS):
        row = rows_from(first, TILE_ROWS)
        z = load_tile(x, row, column, rows, COLUMNS) + shift
        if GATED:
            pair = band_and_columns(COLUMNS // 2, TILE_COLUMNS // 2)[1]
            dy = load_tile(grad, row, pair, rows, COLUMNS // 2)
            gate, up = tl.split(z.reshape(TILE_ROWS, TILE_COLUMNS // 2, 2))
            value, slope = _value_and_slope(gate, FUNCTION)
            dz = tl.interleave(dy * up * slope, dy * value)
        else:
            dz = load_tile(grad, row, column, rows, COLUMNS) * _value_and_slope(z, FUNCTION)[1]
        store_tile(grad_x, row, column, rows, COLUMNS, dz)
        store_cast(cast_values, cast_scales, grad_x, row, column, rows, COLUMNS, dz)
        total += dz
    store_band_sums(band_sums, band, column, COLUMNS, total)


@triton.jit
def _value_and_slope(z: tl.tensor, FUNCTION: tl.constexpr) -> Any:
    """The function and its derivative, which is compiled away if unused.

    Every function here is z times a share of it.
    """
    if FUNCTION == "gelu_tanh":
        # (1 + tanh(u)) / 2 = sigmoid(2u), with 2u = sqrt(8 / pi) * (z + 0.044715 z^3).
        share = tl.sigmoid(z * (1.5957691216057308 + 0.07135481627260025 * z * z))
        share_slope = share * (1 - share) * (1.5957691216057308 + 0.21406444881780073 * z * z)
    elif FUNCTION == "gelu_erf":
        share = 0.5 + 0.5 * tl.erf(z * 0.7071067811865476)
        share_slope = 0.3989422804014327 * tl.exp(-0.5 * z * z)
    elif FUNCTION == "silu":
        share = tl.sigmoid(z)
        share_slope = share * (1 - share)
    elif FUNCTION == "relu":
        share, share_slope = (z > 0).to(tl.float32), 0.0
    elif FUNCTION == "squared_relu":
        share_slope = (z > 0).to(tl.float32)
        share = z * share_slope
    else:
        tl.static_assert(FUNCTION == "identity")
        share, share_slope = 1.0, 0.0
    return z * share, share + z * share_slope
