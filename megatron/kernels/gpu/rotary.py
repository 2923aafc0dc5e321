"""Moves heads between the fused projection and separate tensors, rotating queries and keys.

A program takes one query group of a few tokens, so it reads their angles once for all its heads.
"""

import triton
import triton.language as tl
from torch import Tensor

from megatron.kernels.gpu.launch import launcher
from megatron.kernels.gpu.tiles import ceil_div, power_of_two, rows_from
from megatron.kernels.specs import QKV

_ELEMENTS_OF_A_HEAD = 2048


def unpack_heads(
    qkv: Tensor,
    groups: int,
    channels: int,
    cos: Tensor | None,
    sin: Tensor | None,
    interleaved: bool = False,
) -> QKV:
    samples, positions, width = qkv.shape
    query = qkv.new_empty((samples, positions, width // channels - 2 * groups, channels))
    shape = samples, positions, groups, channels
    apart = query, qkv.new_empty(shape), qkv.new_empty(shape)
    _launch(qkv, apart, cos, sin, interleaved, packs=False)
    return apart


def pack_heads(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    interleaved: bool = False,
) -> Tensor:
    samples, positions, heads, channels = query.shape
    qkv = query.new_empty((samples, positions, (heads + 2 * key.shape[2]) * channels))
    apart = query.contiguous(), key.contiguous(), value.contiguous()
    _launch(qkv, apart, cos, sin, interleaved, packs=True)
    return qkv


def _launch(
    qkv: Tensor, apart: QKV, cos: Tensor | None, sin: Tensor | None, interleaved: bool, packs: bool
) -> None:
    samples, positions, heads, channels = apart[0].shape
    tokens, groups = samples * positions, apart[1].shape[2]
    pairs, width = 0 if cos is None else cos.shape[1], power_of_two(channels)
    rows = max(1, _ELEMENTS_OF_A_HEAD // width)
    launcher(
        _move_heads,
        ceil_div(tokens, rows) * groups,
        4,
        PACKS=packs,
        GROUPS=groups,
        SHARING=heads // groups,
        CHANNELS=channels,
        WIDTH=width,
        PAIRS=pairs,
        PAIRS_WIDTH=power_of_two(pairs),
        TILE_ROWS=rows,
    )(qkv, *apart, cos, sin, tokens, positions, interleaved)


@triton.jit(do_not_specialize=["tokens", "positions"])
def _move_heads(
    qkv: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    tokens: int,
    positions: int,
    INTERLEAVED: tl.constexpr,
    PACKS: tl.constexpr,
    GROUPS: tl.constexpr,
    SHARING: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
    PAIRS_WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
) -> None:
    token = rows_from(tl.program_id(0) // GROUPS * TILE_ROWS, TILE_ROWS)
    inside = token < tokens
    corner = (token.to(tl.int64) * GROUPS + tl.program_id(0) % GROUPS) * CHANNELS
    qkv += corner * (SHARING + 2)
    query += corner * SHARING
    cos, sin = 1.0, 0.0
    if PAIRS > 0:
        pair = tl.arange(0, PAIRS_WIDTH)[None, :]
        angle = token % positions * PAIRS + pair
        cos, sin = tl.load(cosines + angle, pair < PAIRS), tl.load(sines + angle, pair < PAIRS)
    for at in range(0, SHARING * CHANNELS, CHANNELS):
        _move(qkv + at, query + at, inside, cos, sin, INTERLEAVED, PACKS, CHANNELS, WIDTH, PAIRS)
    qkv += SHARING * CHANNELS
    _move(qkv, key + corner, inside, cos, sin, INTERLEAVED, PACKS, CHANNELS, WIDTH, PAIRS)
    _move(qkv + CHANNELS, value + corner, inside, cos, sin, INTERLEAVED, PACKS, CHANNELS, WIDTH, 0)


@triton.jit
def _move(
    fused: tl.tensor,
    apart: tl.tensor,
    inside: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    INTERLEAVED: tl.constexpr,
    PACKS: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    """Move one head of each token. The pointers are [token, 1]."""
    source, target = apart if PACKS else fused, fused if PACKS else apart
    if PAIRS > 0 and INTERLEAVED:
        # One read of both neighbours is contiguous, where one of each would not be.
        both = tl.arange(0, 2 * cos.shape[1])[None, :]
        turned, sin = inside & (both < 2 * PAIRS), -sin if PACKS else sin
        x = tl.load(source + both, turned).to(tl.float32)
        first, second = tl.split(x.reshape(cos.shape[0], cos.shape[1], 2))
        x = tl.interleave(first * cos - second * sin, second * cos + first * sin)
        tl.store(target + both, x, turned)
    elif PAIRS > 0:
        pair = tl.arange(0, cos.shape[1])[None, :]
        turned, sin = inside & (pair < PAIRS), -sin if PACKS else sin
        first = tl.load(source + pair, turned).to(tl.float32)
        second = tl.load(source + PAIRS + pair, turned).to(tl.float32)
        tl.store(target + pair, first * cos - second * sin, turned)
        tl.store(target + PAIRS + pair, second * cos + first * sin, turned)
    if 2 * PAIRS < CHANNELS:
        channel = 2 * PAIRS + tl.arange(0, WIDTH)[None, :]
        unturned = inside & (channel < CHANNELS)
        tl.store(target + channel, tl.load(source + channel, unturned), unturned)
