"""How programs share a row-major matrix.

A program takes a band of rows in one stripe of columns, and holds one tile of it at a time.
A band is one tile high, unless the kernel sums columns: then fewer bands leave less to add up.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import triton
import triton.language as tl

from megatron.kernels.gpu.launch import launcher


class Tile(NamedTuple):
    """The block of a matrix that a program holds at a time, and the warps that share it."""

    rows: int
    columns: int
    warps: int

    def band_rows(self, rows: int, columns: int, programs: int) -> int:
        """The band height that shares a matrix among at most about `programs`."""
        bands = ceil_div(programs, ceil_div(columns, self.columns))
        return max(1, ceil_div(rows, bands * self.rows)) * self.rows

    def cover(
        self, kernel: Any, rows: int, columns: int, band_rows: int | None = None
    ) -> Callable[..., None]:
        """The kernel, ready to launch with one program for each band of each stripe."""
        height, width, warps = self
        programs = ceil_div(rows, band_rows or height) * ceil_div(columns, width)
        return launcher(kernel, programs, warps, TILE_ROWS=height, TILE_COLUMNS=width)


def whole_rows(columns: int, elements: int, per_thread: int) -> Tile:
    """A tile of about `elements` that cuts no row, for kernels that reduce along rows."""
    width = max(16, power_of_two(columns))
    rows = max(1, elements // width)
    return Tile(rows, width, warps=min(32, max(1, rows * width // (32 * per_thread))))


# Triton's own versions of these two take microseconds a call on the host.
def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(least: int) -> int:
    return 1 << max(0, least - 1).bit_length()


@triton.jit
def band_and_columns(COLUMNS: tl.constexpr, TILE_COLUMNS: tl.constexpr) -> Any:
    """This program's band number, and its columns as [1, column]."""
    band = tl.program_id(0) // tl.cdiv(COLUMNS, TILE_COLUMNS)
    return band, first_column(COLUMNS, TILE_COLUMNS) + tl.arange(0, TILE_COLUMNS)[None, :]


@triton.jit
def first_column(COLUMNS: tl.constexpr, TILE_COLUMNS: tl.constexpr) -> tl.tensor:
    return tl.program_id(0) % tl.cdiv(COLUMNS, TILE_COLUMNS) * TILE_COLUMNS


@triton.jit
def rows_from(first: tl.tensor, TILE_ROWS: tl.constexpr) -> tl.tensor:
    return first + tl.arange(0, TILE_ROWS)[:, None]


@triton.jit
def load_tile(
    matrix: tl.tensor, row: tl.tensor, column: tl.tensor, rows: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    """A tile in float32, with zeros beyond the matrix."""
    inside = (row < rows) & (column < columns)
    return tl.load(matrix + row.to(tl.int64) * columns + column, inside, 0.0).to(tl.float32)


@triton.jit
def store_tile(
    matrix: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    tile: tl.tensor,
) -> None:
    tl.store(matrix + row.to(tl.int64) * columns + column, tile, (row < rows) & (column < columns))


@triton.jit
def load_vector(vector: tl.tensor, index: tl.tensor, size: tl.tensor) -> tl.tensor:
    return tl.load(vector + index, index < size, 0.0).to(tl.float32)
