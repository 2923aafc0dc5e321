"""An embedding's gradient, without atomics: the ids are sorted, and a program sums an id's rows.

torch's `index_put_` does the same a row at a time, so it waits for the commonest token.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron.kernels.gpu.tiles import Tile, band_and_columns, rows_from

_TILE = Tile(rows=16, columns=512, warps=4)


def add_rows(total: Tensor, ids: Tensor, grad: Tensor) -> None:
    rows, columns = grad.shape
    ids, order = ids.int().sort(stable=True)
    ends = torch.searchsorted(ids, ids, right=True, out_int32=True)
    add = _TILE.cover(_add_rows, rows, columns, band_rows=1)
    add(total, grad.contiguous(), ids, order, ends, columns)


@triton.jit
def _add_rows(
    total: tl.tensor,
    grad: tl.tensor,
    ids: tl.tensor,
    order: tl.tensor,
    ends: tl.tensor,
    COLUMNS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    """Each sorted place has programs, but only those at the start of a run of equal ids work."""
    start, column = band_and_columns(COLUMNS, TILE_COLUMNS)
    if tl.load(ends + start - 1, start > 0, 0) == start:
        end, sums = tl.load(ends + start), tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
        for first in range(start, end, TILE_ROWS):
            at = rows_from(first, TILE_ROWS)
            row, inside = tl.load(order + at, at < end, 0), (at < end) & (column < COLUMNS)
            sums += tl.load(grad + row * COLUMNS + column, inside, 0.0).to(tl.float32)
        own = total + tl.load(ids + start).to(tl.int64) * COLUMNS + column
        summed = tl.load(own, column < COLUMNS).to(tl.float32) + tl.sum(sums, 0, keep_dims=True)
        tl.store(own, summed, column < COLUMNS)
