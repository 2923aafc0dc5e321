"""What the passes of tiled attention share (Dao, 2023).

A program holds a tile of one head's queries or keys, and walks over the other kind a step at a
time. Only steps on the diagonal pay for the causal mask. Exponentials are in base 2, as the GPU's
are.

There may be `past` positions that have keys but no queries. Queries still go by their positions,
and so do the edges of their tiles, which keeps the diagonal where it is in a square. The rows
before `past` are masked as those beyond the end are. In a square it is None, and compiles away.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from megatron.kernels.gpu.philox import DROPOUT_NUMBERS

VARYING = ["window", "first_head", *DROPOUT_NUMBERS]
LOG2_E = tl.constexpr(math.log2(math.e))


class Layout(NamedTuple):
    """The sizes and strides that are compiled in. A gradient has the strides of its tensor."""

    heads: int
    groups: int
    sharing: int
    channels: int
    #: `channels`, rounded up to a power of two.
    width: int
    #: In elements, from one token to the next, through all samples. Values lie as keys do.
    query_stride: int
    key_stride: int
    head_stride: int
    #: How float32 is multiplied: "ieee" or "tf32".
    precision: str


@triton.jit
def locate(
    positions: tl.tensor,
    past: tl.tensor,
    HEADS: tl.constexpr,
    TILE: tl.constexpr,
    REVERSE: tl.constexpr,
) -> Any:
    """This program's sample, head and first position. The longest walks should start first.

    Only tiles of queries, which go in reverse, have a `past`.
    """
    tiles = tl.cdiv(positions, TILE)
    held = tiles if past is None else tiles - past // TILE
    head, tile = tl.program_id(0) // held, tl.program_id(0) % held
    if REVERSE:
        tile = tiles - 1 - tile
    return (head // HEADS).to(tl.int64), head % HEADS, tile * TILE


@triton.jit
def origin(run: tl.tensor, positions: tl.tensor, past: tl.tensor) -> tl.tensor:
    """Where position 0 would lie, in this one of several runs of queries that lie end to end."""
    return run * positions if past is None else run * (positions - past) - past


@triton.jit
def has_query(at: tl.tensor, positions: tl.tensor, past: tl.tensor) -> tl.tensor:
    return at < positions if past is None else (at >= past) & (at < positions)


@triton.jit
def query_rows(
    x: tl.tensor,
    sample: tl.tensor,
    head: tl.tensor,
    positions: tl.tensor,
    past: tl.tensor,
    L: tl.constexpr,
) -> Any:
    """One head of the queries or their gradient, as (corner, row stride, rows)."""
    corner = x + origin(sample, positions, past) * L.query_stride + head * L.head_stride
    return corner, L.query_stride, positions


@triton.jit
def key_rows(
    x: tl.tensor, sample: tl.tensor, group: tl.tensor, positions: tl.tensor, L: tl.constexpr
) -> Any:
    return x + sample * positions * L.key_stride + group * L.head_stride, L.key_stride, positions


@triton.jit
def output_rows(
    x: tl.tensor,
    sample: tl.tensor,
    head: tl.tensor,
    positions: tl.tensor,
    past: tl.tensor,
    L: tl.constexpr,
) -> Any:
    corner = x + (origin(sample, positions, past) * L.heads + head) * L.channels
    return corner, L.heads * L.channels, positions


@triton.jit
def load_rows(
    head: tl.tuple, first: tl.tensor, row: tl.tensor, L: tl.constexpr, past: tl.tensor = None
) -> tl.tensor:
    """The rows `first + row`, with zeros beyond the head."""
    pointers, inside = _rows(head, first, row, L, past)
    return tl.load(pointers, inside, 0.0)


@triton.jit
def store_rows(
    head: tl.tuple,
    first: tl.tensor,
    row: tl.tensor,
    tile: tl.tensor,
    L: tl.constexpr,
    past: tl.tensor = None,
) -> None:
    pointers, inside = _rows(head, first, row, L, past)
    tl.store(pointers, tile, inside)


@triton.jit
def _rows(
    head: tl.tuple, first: tl.tensor, row: tl.tensor, L: tl.constexpr, past: tl.tensor
) -> Any:
    corner, stride, rows = head
    row, channel = row[:, None], tl.arange(0, L.width)[None, :]
    corner += tl.cast(first, tl.int64) * stride
    pointers, inside = corner + (row * stride + channel), row < rows - first
    if past is not None:
        inside &= row >= past - first
    return pointers, inside & (channel < L.channels)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, L: tl.constexpr) -> tl.tensor:
    return tl.dot(a.to(b.dtype), b, total, input_precision=L.precision)


@triton.jit
def within_window(start: tl.tensor, query_at: tl.tensor, window: tl.tensor) -> tl.tensor:
    """Each query's first visible key, if `start` is that of its document, or None without any."""
    edge = query_at - window + 1
    return edge if start is None else tl.maximum(start, edge)


@triton.jit
def masked(
    products: tl.tensor,
    query_at: tl.tensor,
    key_at: tl.tensor,
    slope: tl.tensor,
    start: tl.tensor,
    DIAGONAL: tl.constexpr,
) -> tl.tensor:
    """The products with ALiBi and the masks. The positions broadcast to them either way round.

    The scale is left for the multiply-add before the exponential, so `slope` is divided by it.
    """
    if slope is not None:
        products -= slope * (query_at.to(tl.float32) - key_at.to(tl.float32))
    if start is not None:
        products = tl.where(key_at >= start, products, -float("inf"))
    if DIAGONAL:
        products = tl.where(key_at <= query_at, products, -float("inf"))
    return products
