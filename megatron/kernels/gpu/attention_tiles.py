"""What the two passes of tiled attention share (Dao, 2023).

A program holds a tile of one head's queries or keys, and walks over the other kind a step at a
time. Only steps on the diagonal pay for the causal mask. Logits are in base 2, as the GPU's
exponential is.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from megatron.kernels.gpu.philox import DROPOUT_NUMBERS, dropout_arguments
from megatron.kernels.gpu.tiles import ceil_div, launcher, power_of_two
from megatron.kernels.specs import Scores

VARYING = ["first_head", *DROPOUT_NUMBERS]
LOG2_E = tl.constexpr(math.log2(math.e))


class Walk(NamedTuple):
    #: Positions that a program holds: a multiple of `step`.
    tile: int
    step: int
    warps: int
    stages: int


#: No tensor cores to feed. Larger tiles of wide heads spill kilobytes of registers.
_FLOAT32_WALKS = {64: Walk(32, 16, 4, 1), 128: Walk(16, 16, 8, 1), 256: Walk(16, 16, 8, 1)}


def launch(
    kernel: Any,
    walks: dict[int, Walk],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scores: Scores,
    *tensors: Tensor,
    held_heads: int,
) -> None:
    """Run one program for each tile of each held head. `walks` goes by the head size."""
    samples, positions, heads, channels = query.shape
    width = max(16, power_of_two(channels))
    walk = (walks if query.itemsize == 2 else _FLOAT32_WALKS)[max(64, width)]
    starts = scores.document_start
    launcher(kernel, samples * held_heads * ceil_div(positions, walk.tile), walk.warps)(
        query,
        key,
        value,
        *tensors,
        scores.alibi_slopes,
        None if starts is None else starts.contiguous(),
        query.stride(),
        key.stride(),
        value.stride(),
        positions,
        float(scores.scale),
        scores.first_head,
        *dropout_arguments(scores.dropout, query),
        HEADS=heads,
        SHARING=heads // key.shape[2],
        CHANNELS=channels,
        WIDTH=width,
        TILE=walk.tile,
        STEP=walk.step,
        num_stages=walk.stages,
    )


@triton.jit
def locate(
    positions: tl.tensor, HEADS: tl.constexpr, TILE: tl.constexpr, REVERSE: tl.constexpr
) -> Any:
    """This program's sample, head and first position. The longest walks should start first."""
    tiles = tl.cdiv(positions, TILE)
    head, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    if REVERSE:
        tile = tiles - 1 - tile
    return (head // HEADS).to(tl.int64), head % HEADS, tile * TILE


@triton.jit
def head_of(
    x: tl.tensor, strides: tl.tuple, sample: tl.tensor, head: tl.tensor, positions: tl.tensor
) -> Any:
    """One head of x [sample, position, head, channel], as (corner, row stride, rows)."""
    return x + sample * strides[0] + head.to(tl.int64) * strides[2], strides[1], positions


@triton.jit
def dense_head_of(
    x: tl.tensor,
    sample: tl.tensor,
    head: tl.tensor,
    positions: tl.tensor,
    HEADS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> Any:
    """The same, for a contiguous x."""
    return x + (sample * positions * HEADS + head) * CHANNELS, HEADS * CHANNELS, positions


@triton.jit
def load_rows(
    head: tl.tuple,
    first: tl.tensor,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    pointers, inside = _rows(head, first, ROWS, CHANNELS, WIDTH)
    return tl.load(pointers, inside, 0.0)


@triton.jit
def store_rows(head: tl.tuple, first: tl.tensor, tile: tl.tensor, CHANNELS: tl.constexpr) -> None:
    pointers, inside = _rows(head, first, tile.shape[0], CHANNELS, tile.shape[1])
    tl.store(pointers, tile, inside)


@triton.jit
def _rows(
    head: tl.tuple,
    first: tl.tensor,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> Any:
    corner, stride, rows = head
    row, channel = tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    corner += tl.cast(first, tl.int64) * stride
    return corner + (row * stride + channel), (first + row < rows) & (channel < CHANNELS)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    return tl.dot(a.to(b.dtype), b, total, input_precision="ieee")


@triton.jit
def logits_of(
    products: tl.tensor,
    query_at: tl.tensor,
    key_at: tl.tensor,
    scale: tl.tensor,
    slope: tl.tensor,
    start: tl.tensor,
    DIAGONAL: tl.constexpr,
) -> tl.tensor:
    """Scaled, biased and masked. The positions broadcast to the products, either way round."""
    logits = products * (scale * LOG2_E)
    if slope is not None:
        logits -= slope * LOG2_E * (query_at.to(tl.float32) - key_at.to(tl.float32))
    if start is not None:
        logits = tl.where(key_at >= start, logits, -float("inf"))
    if DIAGONAL:
        logits = tl.where(key_at <= query_at, logits, -float("inf"))
    return logits
