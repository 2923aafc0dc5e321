"""The two passes of cross-entropy over this rank's share of the vocabulary."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron.kernels.gpu.launch import launcher
from megatron.kernels.gpu.soft_cap import cap_argument, soft_capped
from megatron.kernels.gpu.tiles import (
    Tile,
    band_and_columns,
    load_tile,
    load_vector,
    rows_from,
    store_tile,
)

#: A stretch of one row, folded so that each thread holds one row of the tile.
_FOLDED_TILE = Tile(rows=512, columns=8, warps=8)
_BACKWARD_TILE = Tile(rows=1, columns=2048, warps=4)


def log_sum_exp(logits: Tensor, columns: int, soft_cap: float | None = None) -> Tensor:
    rows, width = logits.shape
    out = logits.new_empty(rows, dtype=torch.float32)
    lanes, run, warps = _FOLDED_TILE
    launcher(_log_sum_exp, rows, warps)(
        logits, out, min(columns, width), cap_argument(soft_cap), width, lanes, run
    )
    return out


def cross_entropy_backward(
    logits: Tensor,
    columns: int,
    lse: Tensor,
    targets: Tensor,
    grad: Tensor,
    z_loss: float = 0,
    soft_cap: float | None = None,
) -> None:
    rows, width = logits.shape
    _BACKWARD_TILE.cover(_cross_entropy_backward, rows, width)(
        logits, lse, targets, grad, rows, columns, float(z_loss), cap_argument(soft_cap), width
    )


@triton.jit(do_not_specialize=["columns"])
def _log_sum_exp(
    logits: tl.tensor,
    out: tl.tensor,
    columns: int,
    cap: tl.tensor,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """A row's log-sum-exp. Each lane keeps its own peak, so threads meet only after the loads."""
    logits += tl.program_id(0).to(tl.int64) * WIDTH
    offset = tl.arange(0, LANES)[:, None] * RUN + tl.arange(0, RUN)[None, :]
    peak = tl.full((LANES,), -1e38, tl.float32)  # Finite, for lanes that never see a logit.
    total = tl.zeros((LANES,), tl.float32)
    for first in range(0, columns, LANES * RUN):
        column = first + offset
        # A mask at the odd `columns` would split the load into single elements.
        z = tl.load(logits + column, column < WIDTH).to(tl.float32)
        if cap is not None:
            z = soft_capped(z, cap)[0]
        z = tl.where(column < columns, z, -float("inf"))
        higher = tl.maximum(peak, tl.max(z, 1))
        total = total * tl.exp(peak - higher) + tl.sum(tl.exp(z - higher[:, None]), 1)
        peak = higher
    highest = tl.max(peak)
    tl.store(out + tl.program_id(0), highest + tl.log(tl.sum(total * tl.exp(peak - highest))))


@triton.jit(do_not_specialize=["lse", "targets", "grad", "rows", "columns"])
def _cross_entropy_backward(
    logits: tl.tensor,
    lse: tl.tensor,
    targets: tl.tensor,
    grad: tl.tensor,
    rows: int,
    columns: int,
    z_loss: float,
    cap: tl.tensor,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    band, column = band_and_columns(WIDTH, TILE_COLUMNS)
    row = rows_from(band * TILE_ROWS, TILE_ROWS)
    row_lse = load_vector(lse, row, rows)
    z = load_tile(logits, row, column, rows, WIDTH)
    if cap is not None:
        z, cap_slope = soft_capped(z, cap)
    slope = tl.exp(z - row_lse) * (1 + 2 * z_loss * row_lse)
    error = tl.where(column == tl.load(targets + row, row < rows), slope - 1, slope)
    if cap is not None:
        error *= cap_slope
    grad_logits = tl.where(column < columns, error * load_vector(grad, row, rows), 0.0)
    store_tile(logits, row, column, rows, WIDTH, grad_logits)
