"""The norms of the queries and keys in a fused projection.

Each of the two parts is a matrix whose rows are the normed vectors: heads, or under a wide norm,
tokens. The first programs take bands of the queries. The others take the keys, and copy the values.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron.kernels.gpu.column_sums import add_band_sums, empty_band_sums, store_band_sums
from megatron.kernels.gpu.launch import launcher
from megatron.kernels.gpu.norm import held_tile, load_gain
from megatron.kernels.gpu.tiles import ceil_div, load_vector, rows_from
from megatron.kernels.specs import QKNorm

_BACKWARD_PROGRAMS = 512
_SIZES = ["q_rows", "k_rows", "band_rows"]


def qk_norm_moments(qkv: Tensor, norm: QKNorm) -> Tensor:
    moments = qkv.new_empty(*qkv.shape[:-1], 2, 2, dtype=torch.float64)
    _cover(_qk_norm_forward, qkv, norm)(qkv, None, None, None, None, moments, None)
    return moments


def qk_norm_forward(
    qkv: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    q_bias: Tensor | None,
    k_bias: Tensor | None,
    moments: Tensor | None,
    norm: QKNorm,
) -> Tensor:
    out = torch.empty_like(qkv)
    _cover(_qk_norm_forward, qkv, norm)(qkv, q_weight, k_weight, q_bias, k_bias, moments, out)
    return out


def qk_norm_projections(
    grad: Tensor, qkv: Tensor, q_weight: Tensor, k_weight: Tensor, moments: Tensor, norm: QKNorm
) -> Tensor:
    projections = torch.empty_like(moments, dtype=torch.float32)
    inputs = grad, qkv, q_weight, k_weight, moments
    _cover(_qk_norm_backward, qkv, norm)(*inputs, projections, None, None, None, None, None)
    return projections


def qk_norm_backward(
    grad: Tensor,
    qkv: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    moments: Tensor | None,
    norm: QKNorm,
    projections: Tensor | None,
    *sums: Tensor | None,
) -> Tensor:
    rows, width = _rows(qkv, norm), norm.widths[0]
    band_rows = held_tile(width).band_rows(sum(rows), width, _BACKWARD_PROGRAMS)
    bands = [empty_band_sums(*each, band_rows) for each in zip(sums, 2 * rows, strict=True)]
    grad_qkv, inputs = torch.empty_like(qkv), (grad, qkv, q_weight, k_weight, moments)
    _cover(_qk_norm_backward, qkv, norm, band_rows)(*inputs, projections, grad_qkv, *bands)
    for total, band_sums in zip(sums, bands, strict=True):
        add_band_sums(total, band_sums)
    return grad_qkv


def _rows(qkv: Tensor, norm: QKNorm) -> tuple[int, int]:
    keys = qkv.numel() // ((norm.sharing + 2) * norm.widths[1])
    return keys if norm.wide else keys * norm.sharing, keys


def _cover(kernel: Any, qkv: Tensor, norm: QKNorm, band_rows: int = 0) -> Callable[..., None]:
    """The kernel, ready to launch on its tensors with one program for each band of each part."""
    (q_rows, k_rows), tile = _rows(qkv, norm), held_tile(norm.widths[0])
    band_rows = band_rows or tile.rows
    programs = ceil_div(q_rows, band_rows) + ceil_div(k_rows, band_rows)
    launch = launcher(kernel, programs, tile.warps, TILE_ROWS=tile.rows, TILE_COLUMNS=tile.columns)
    sizes = norm.sharing, norm.channels, *norm.widths
    options = float(norm.eps), float(norm.ranks), norm.centre, norm.plus_one
    return functools.partial(launch, q_rows, k_rows, band_rows, *sizes, *options)


@triton.jit(do_not_specialize=_SIZES)
def _qk_norm_forward(
    q_rows: int,
    k_rows: int,
    band_rows: int,
    SHARING: tl.constexpr,
    CHANNELS: tl.constexpr,
    Q_WIDTH: tl.constexpr,
    K_WIDTH: tl.constexpr,
    eps: float,
    ranks: float,
    CENTRE: tl.constexpr,
    PLUS_ONE: tl.constexpr,
    qkv: tl.tensor,
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    q_bias: tl.tensor,
    k_bias: tl.tensor,
    moments: tl.tensor,
    out: tl.tensor,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    """Without `out`, it stores this rank's share of the moments."""
    q_bands, column = tl.cdiv(q_rows, band_rows), tl.arange(0, TILE_COLUMNS)[None, :]
    for KEYS in tl.static_range(2):
        if (tl.program_id(0) >= q_bands) == KEYS:
            rows, width = k_rows if KEYS else q_rows, K_WIDTH if KEYS else Q_WIDTH
            row = rows_from((tl.program_id(0) - KEYS * q_bands) * TILE_ROWS, TILE_ROWS)
            place = _places(row, column, KEYS, SHARING, CHANNELS, K_WIDTH if KEYS else Q_WIDTH)
            inside, pair = (row < rows) & (column < width), 4 * row + 2 * KEYS
            x = tl.load(qkv + place, inside, 0.0).to(tl.float32)
            if out is None:
                mean, variance = _spread(x, inside, width, None, pair, row < rows, CENTRE)
                mean = mean.to(tl.float64)
                tl.store(moments + pair, mean / ranks, row < rows)
                tl.store(moments + pair + 1, (variance + mean * mean) / ranks, row < rows)
            else:
                mean, variance = _spread(x, inside, width, moments, pair, row < rows, CENTRE)
                gain = load_gain(k_weight if KEYS else q_weight, column, PLUS_ONE, width)
                y = (x - mean) * tl.rsqrt(variance + eps) * gain
                if q_bias is not None:
                    y += load_vector(k_bias if KEYS else q_bias, column, width)
                tl.store(out + place, y, inside)
                if KEYS:
                    _copy(out, qkv, place + CHANNELS, inside)


@triton.jit(do_not_specialize=_SIZES)
def _qk_norm_backward(
    q_rows: int,
    k_rows: int,
    band_rows: int,
    SHARING: tl.constexpr,
    CHANNELS: tl.constexpr,
    Q_WIDTH: tl.constexpr,
    K_WIDTH: tl.constexpr,
    eps: float,
    ranks: float,
    CENTRE: tl.constexpr,
    PLUS_ONE: tl.constexpr,
    grad: tl.tensor,
    qkv: tl.tensor,
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    moments: tl.tensor,
    projections: tl.tensor,
    grad_qkv: tl.tensor,
    q_weight_bands: tl.tensor,
    k_weight_bands: tl.tensor,
    q_bias_bands: tl.tensor,
    k_bias_bands: tl.tensor,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    """Without `grad_qkv`, it stores this rank's share of the projections."""
    q_bands, column = tl.cdiv(q_rows, band_rows), tl.arange(0, TILE_COLUMNS)[None, :]
    for KEYS in tl.static_range(2):
        if (tl.program_id(0) >= q_bands) == KEYS:
            rows, width = k_rows if KEYS else q_rows, K_WIDTH if KEYS else Q_WIDTH
            band = tl.program_id(0) - KEYS * q_bands
            gain = load_gain(k_weight if KEYS else q_weight, column, PLUS_ONE, width)
            weight_total = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
            bias_total = weight_total
            for first in range(band * band_rows, (band + 1) * band_rows, TILE_ROWS):
                row = rows_from(first, TILE_ROWS)
                place = _places(row, column, KEYS, SHARING, CHANNELS, K_WIDTH if KEYS else Q_WIDTH)
                inside, pair = (row < rows) & (column < width), 4 * row + 2 * KEYS
                x = tl.load(qkv + place, inside, 0.0).to(tl.float32)
                dy = tl.load(grad + place, inside, 0.0).to(tl.float32)
                mean, variance = _spread(x, inside, width, moments, pair, row < rows, CENTRE)
                rstd = tl.rsqrt(variance + eps)
                normed, scaled = tl.where(inside, (x - mean) * rstd, 0.0), dy * gain
                if projections is None or grad_qkv is None:
                    along_ones = tl.sum(scaled, 1, keep_dims=True) / width
                    along_normed = tl.sum(scaled * normed, 1, keep_dims=True) / width
                else:
                    along_ones = tl.load(projections + pair, row < rows, 0.0)
                    along_normed = tl.load(projections + pair + 1, row < rows, 0.0)
                if grad_qkv is None:
                    tl.store(projections + pair, along_ones / ranks, row < rows)
                    tl.store(projections + pair + 1, along_normed / ranks, row < rows)
                else:
                    weight_total += dy * normed
                    bias_total += dy
                    if CENTRE:
                        scaled -= along_ones
                    tl.store(grad_qkv + place, (scaled - normed * along_normed) * rstd, inside)
                    if KEYS:
                        _copy(grad_qkv, grad, place + CHANNELS, inside)
            if KEYS:
                store_band_sums(k_weight_bands, band, column, width, weight_total)
                store_band_sums(k_bias_bands, band, column, width, bias_total)
            else:
                store_band_sums(q_weight_bands, band, column, width, weight_total)
                store_band_sums(q_bias_bands, band, column, width, bias_total)


@triton.jit
def _places(
    row: tl.tensor,
    column: tl.tensor,
    KEYS: tl.constexpr,
    SHARING: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Where a tile lies. Each group has one run of a part, and a row is whole runs or in one."""
    RUN: tl.constexpr = CHANNELS if KEYS else SHARING * CHANNELS
    STRIDE: tl.constexpr = (SHARING + 2) * CHANNELS
    start = row.to(tl.int64) * WIDTH
    first = start // RUN * STRIDE + start % RUN + KEYS * SHARING * CHANNELS
    return first + (column + column // RUN * (STRIDE - RUN))


@triton.jit
def _spread(
    x: tl.tensor,
    inside: tl.tensor,
    width: tl.tensor,
    moments: tl.tensor,
    pair: tl.tensor,
    is_row: tl.tensor,
    CENTRE: tl.constexpr,
) -> Any:
    """Each row's mean and variance: from its moments over all ranks, or without those from x."""
    if moments is None:
        mean = tl.sum(x, 1, keep_dims=True) / width if CENTRE else tl.zeros(pair.shape, tl.float32)
        centred = tl.where(inside, x - mean, 0.0)
        variance = tl.sum(centred * centred, 1, keep_dims=True) / width
    else:
        mean = tl.load(moments + pair, is_row, 0.0)
        variance = tl.load(moments + pair + 1, is_row, 0.0) - mean * mean
        variance = tl.where(variance < 0, 0.0, variance)
    return mean.to(tl.float32), variance.to(tl.float32)


@triton.jit
def _copy(to: tl.tensor, source: tl.tensor, place: tl.tensor, inside: tl.tensor) -> None:
    tl.store(to + place, tl.load(source + place, inside), inside)
