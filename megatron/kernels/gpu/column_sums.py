"""Bias and gain gradients. Each band's sums are stored, then added in a fixed order: no atomics."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron.kernels.gpu.tiles import Tile, band_and_columns, ceil_div, load_tile, rows_from

_TILE = Tile(rows=32, columns=256, warps=4)
_PROGRAMS = 512
_MANY_BANDS_TILE = Tile(rows=256, columns=16, warps=4)
_FEW_BANDS_TILE = Tile(rows=4, columns=512, warps=4)


def add_column_sums(column_sum: Tensor, x: Tensor) -> None:
    columns = x.shape[-1]
    rows = x.numel() // columns
    band_rows = _TILE.band_rows(rows, columns, _PROGRAMS)
    band_sums = empty_band_sums(column_sum, rows, band_rows)
    _TILE.cover(_sum_bands, rows, columns, band_rows)(x, band_sums, rows, band_rows, columns)
    add_band_sums(column_sum, band_sums)


def empty_band_sums(column_sum: Tensor | None, rows: int, band_rows: int) -> Tensor | None:
    """Room for a kernel's `store_band_sums`, if the sum is wanted."""
    if column_sum is None:
        return None
    shape = ceil_div(rows, band_rows), column_sum.numel()
    return torch.empty(shape, dtype=torch.float32, device=column_sum.device)


def add_band_sums(column_sum: Tensor | None, band_sums: Tensor | None) -> None:
    if band_sums is not None:
        bands, columns = band_sums.shape
        tile = _MANY_BANDS_TILE if bands > 16 else _FEW_BANDS_TILE
        tile.cover(_add_band_sums, 1, columns)(column_sum, band_sums, bands, columns)


@triton.jit
def store_band_sums(
    band_sums: tl.tensor, band: tl.tensor, column: tl.tensor, columns: tl.tensor, total: tl.tensor
) -> None:
    """Store the column sums of `total`, the sum of a band's tiles."""
    sums = tl.sum(total, 0, keep_dims=True)
    tl.store(band_sums + band * columns + column, sums, column < columns)


@triton.jit(do_not_specialize=["rows", "band_rows"])
def _sum_bands(
    x: tl.tensor,
    band_sums: tl.tensor,
    rows: int,
    band_rows: int,
    COLUMNS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    band, column = band_and_columns(COLUMNS, TILE_COLUMNS)
    total = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
    for first in range(band * band_rows, (band + 1) * band_rows, TILE_ROWS):
        total += load_tile(x, rows_from(first, TILE_ROWS), column, rows, COLUMNS)
    store_band_sums(band_sums, band, column, COLUMNS, total)


@triton.jit(do_not_specialize=["bands"], do_not_specialize_on_alignment=["column_sum"])
def _add_band_sums(
    column_sum: tl.tensor,
    band_sums: tl.tensor,
    bands: int,
    COLUMNS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    _, column = band_and_columns(COLUMNS, TILE_COLUMNS)
    total = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
    for first in range(0, bands, TILE_ROWS):
        total += load_tile(band_sums, rows_from(first, TILE_ROWS), column, bands, COLUMNS)
    before = tl.load(column_sum + column, column < COLUMNS)
    tl.store(column_sum + column, before + tl.sum(total, 0, keep_dims=True), column < COLUMNS)
