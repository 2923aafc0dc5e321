"""Moves heads out of the fused projection and back, and rotates them on the way."""

import torch
from torch import Tensor

from megatron.kernels.specs import QKV


def unpack_heads(
    qkv: Tensor,
    groups: int,
    channels: int,
    cos: Tensor | None,
    sin: Tensor | None,
    interleaved: bool = False,
) -> QKV:
    """Copy queries, keys and values out of the fused projection, and rotate the first two.

    The float32 tables are [position, n], and may be longer than needed. They turn the channel pairs
    (i, i + n), or if `interleaved` (2i, 2i + 1). Channels from 2n on pass through.
    """
    slots = qkv.unflatten(2, (groups, -1, channels))
    query, key, value = slots[:, :, :, :-2].flatten(2, 3), slots[:, :, :, -2], slots[:, :, :, -1]
    query, key = (_rotate(x, cos, sin, 1, interleaved) for x in (query, key))
    return query, key, value.contiguous()


def pack_heads(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    interleaved: bool = False,
) -> Tensor:
    """The inverse of `unpack_heads`, which is also its gradient. The inputs may be strided."""
    parts = *(_rotate(x, cos, sin, -1, interleaved) for x in (query, key)), value
    return torch.cat([x.unflatten(2, (key.shape[2], -1)) for x in parts], 3).flatten(2)


def _rotate(
    x: Tensor, cos: Tensor | None, sin: Tensor | None, sign: int, interleaved: bool
) -> Tensor:
    if cos is None or sin is None:
        return x.contiguous()
    positions, pairs = x.shape[1], cos.shape[1]
    turned, rest = x.float().split([2 * pairs, x.shape[3] - 2 * pairs], dim=3)
    shape, axis = ((pairs, 2), 4) if interleaved else ((2, pairs), 3)
    first, second = turned.unflatten(3, shape).unbind(axis)
    cos, sin = cos[:positions, None], sign * sin[:positions, None]
    turned = torch.stack([first * cos - second * sin, second * cos + first * sin], axis)
    return torch.cat([turned.flatten(3), rest], 3).to(x.dtype)
