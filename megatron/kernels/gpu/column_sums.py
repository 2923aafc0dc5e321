"""Bias and gain gradients. Each band's sums are stored, then added in a fixed order: no atomics."""

import triton
import triton.language as tl
from torch import Tensor

from megatron.kernels.gpu.tiles import Tile, band_and_columns, ceil_div, load_tile, rows_from
from megatron.kernels.gradients import deferred_sums

_TILE = Tile(rows=64, columns=128, warps=4)
_PROGRAMS = 512
_BANDS_TILE = Tile(rows=64, columns=32, warps=4)
#: A GPT block has this many biases and gains.
_SUMS_A_LAUNCH = 8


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
    return column_sum.new_empty(ceil_div(rows, band_rows), column_sum.numel())


def add_band_sums(column_sum: Tensor | None, band_sums: Tensor | None) -> None:
    if column_sum is not None and band_sums is not None:
        deferred_sums.add(column_sum, band_sums, _add_all_band_sums)


def _add_all_band_sums(sums: list[tuple[Tensor, Tensor]]) -> None:
    """Finish sums, a fixed number a launch so that one binary serves. The spares are empty."""
    for first in range(0, len(sums), _SUMS_A_LAUNCH):
        totals, band_sums = zip(*sums[first : first + _SUMS_A_LAUNCH], strict=True)
        # Triton would specialise on the integers in a tuple, but it does not on floats.
        sizes = tuple([float(size) for each in band_sums for size in each.shape])
        spares = _SUMS_A_LAUNCH - len(totals)
        _BANDS_TILE.cover(_add_band_sums, _SUMS_A_LAUNCH, int(max(sizes[1::2])), band_rows=1)(
            totals + totals[:1] * spares,
            band_sums + band_sums[:1] * spares,
            sizes + (0.0, 0.0) * spares,
            _SUMS_A_LAUNCH,
        )


@triton.jit
def store_band_sums(
    band_sums: tl.tensor, band: tl.tensor, column: tl.tensor, columns: tl.tensor, total: tl.tensor
) -> None:
    """Store the column sums of `total`, the sum of a band's tiles, if they are wanted."""
    if band_sums is not None:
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


@triton.jit
def _add_band_sums(
    totals: tl.tuple,
    all_band_sums: tl.tuple,
    sizes: tl.tuple,
    SUMS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    """A program finishes one stripe of one sum. `sizes` has each sum's bands, then its columns."""
    stripe = tl.program_id(0) // SUMS * TILE_COLUMNS
    column = stripe + tl.arange(0, TILE_COLUMNS)[None, :]
    for SUM in tl.static_range(SUMS):
        bands, columns = tl.cast(sizes[2 * SUM], tl.int32), tl.cast(sizes[2 * SUM + 1], tl.int32)
        if (tl.program_id(0) % SUMS == SUM) & (stripe < columns):
            tiles = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
            for first in range(0, bands, TILE_ROWS):
                row = rows_from(first, TILE_ROWS)
                tiles += load_tile(all_band_sums[SUM], row, column, bands, columns)
            total, inside = totals[SUM] + column, column < columns
            tl.store(total, tl.load(total, inside) + tl.sum(tiles, 0, keep_dims=True), inside)
