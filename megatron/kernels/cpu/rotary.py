"""Moves heads out of the fused projection and back, and rotates them on the way."""

from collections.abc import Sequence

from torch import Tensor

from megatron.kernels.heap import allocate
from megatron.kernels.native import expect, launch
from megatron.kernels.specs import QKV


def unpack_heads(
    qkv: Tensor,
    groups: int,
    channels: int,
    cos: Tensor | None,
    sin: Tensor | None,
    interleaved: bool = False,
) -> QKV:
    samples, positions, width = qkv.shape
    query = allocate(qkv, (samples, positions, width // channels - 2 * groups, channels))
    shape = samples, positions, groups, channels
    apart = query, allocate(qkv, shape), allocate(qkv, shape)
    _move_heads(qkv, apart, cos, sin, interleaved, packs=False)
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
    groups = key.shape[2]
    expect(query.shape, query, strided=True)
    expect((samples, positions, groups, channels), key, value, strided=True)
    qkv = allocate(query, (samples, positions, (heads + 2 * groups) * channels))
    apart = [x if x.stride(3) == 1 else x.contiguous() for x in (query, key, value)]
    _move_heads(qkv, apart, cos, sin, interleaved, packs=True)
    return qkv


def _move_heads(
    qkv: Tensor,
    apart: Sequence[Tensor],
    cos: Tensor | None,
    sin: Tensor | None,
    interleaved: bool,
    packs: bool,
) -> None:
    samples, positions, heads, channels = shape = apart[0].shape
    groups, pairs = apart[1].shape[2], turned_pairs(cos, sin, positions, channels)
    if heads % groups:
        raise ValueError(f"{heads} query heads cannot share {groups} key heads evenly")
    expect((samples, positions, (heads + 2 * groups) * channels), qkv)
    launch("move_heads", qkv, *apart, cos, sin, shape, groups, pairs, packs, interleaved)


def turned_pairs(cos: Tensor | None, sin: Tensor | None, positions: int, channels: int) -> int:
    """How many pairs of channels the tables turn. They must reach over all the positions."""
    rows, pairs = (positions, 0) if cos is None else cos.shape
    if 2 * pairs > channels:
        raise ValueError(f"cannot turn {pairs} pairs of {channels} channels")
    expect((max(rows, positions), pairs), cos, sin)
    return pairs
