"""Rotary position embedding, reading straight from a view of the fused projection."""

import triton
import triton.language as tl
from torch import Tensor

from megatron.kernels.gpu.tiles import Tile, power_of_two, rows_from

_PAIRS_PER_TILE = 1024


def rotate(x: Tensor, cos: Tensor, sin: Tensor, backwards: bool) -> Tensor:
    samples, positions, heads, channels = x.shape
    rows, pairs = samples * positions * heads, cos.shape[-1]
    out, width = x.new_empty(x.shape), power_of_two(pairs)
    tile = Tile(max(1, _PAIRS_PER_TILE // width), width, warps=4)
    sign = -1.0 if backwards else 1.0
    tile.cover(_rotate, rows, 1)(
        x, cos, sin, out, rows, positions, sign, *x.stride(), heads, channels, pairs
    )
    return out


@triton.jit(do_not_specialize=["rows", "positions"])
def _rotate(
    x: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    out: tl.tensor,
    rows: int,
    positions: int,
    sign: float,
    sample_stride: tl.int64,
    position_stride: tl.int64,
    head_stride: tl.int64,
    CHANNEL_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    CHANNELS: tl.constexpr,
    PAIRS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    row = rows_from(tl.program_id(0) * TILE_ROWS, TILE_ROWS)  # One head of one token.
    sample, position, head = row // HEADS // positions, row // HEADS % positions, row % HEADS
    x += sample.to(tl.int64) * sample_stride + position.to(tl.int64) * position_stride
    x += head.to(tl.int64) * head_stride
    out += row.to(tl.int64) * CHANNELS

    pair = tl.arange(0, TILE_COLUMNS)[None, :]
    inside = (row < rows) & (pair < PAIRS)
    cos = tl.load(cosines + position * PAIRS + pair, inside)
    sin = tl.load(sines + position * PAIRS + pair, inside) * sign
    first = tl.load(x + pair * CHANNEL_STRIDE, inside).to(tl.float32)
    second = tl.load(x + (PAIRS + pair) * CHANNEL_STRIDE, inside).to(tl.float32)
    tl.store(out + pair, first * cos - second * sin, inside)
    tl.store(out + PAIRS + pair, second * cos + first * sin, inside)

    for start in range(2 * PAIRS, CHANNELS, TILE_COLUMNS):
        channel = start + pair
        unturned = (row < rows) & (channel < CHANNELS)
        tl.store(out + channel, tl.load(x + channel * CHANNEL_STRIDE, unturned), unturned)
