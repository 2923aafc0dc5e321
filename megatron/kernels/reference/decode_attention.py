"""Attention for one new token a sample."""

import math

import torch
from torch import Tensor

from megatron.kernels.reference.elementwise import capped
from megatron.kernels.reference.rotary import unpack_heads
from megatron.kernels.specs import AttentionOptions


def decode_attention(
    qkv: Tensor,
    cache: Tensor,
    length: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    options: AttentionOptions,
    interleaved: bool = False,
) -> Tensor:
    """Attention for one new token a sample, whose key and value join the cache.

    `qkv` is the fused projection's [sample, 1, column]. `cache` is [key or value, sample, group,
    position, channel], and may hold anything from position `length` on, which is an int64 [1].
    What lies before the window is not read. The tables are those of `unpack_heads`.
    Gives [sample, 1, head * channel].
    """
    _, samples, groups, room, channels = cache.shape
    if cos is not None and sin is not None:
        cos, sin = cos[length], sin[length]
    query, key, value = unpack_heads(qkv, groups, channels, cos, sin, interleaved)
    cache.index_copy_(3, length, torch.stack([key, value]).transpose(2, 3))
    position = torch.arange(room, device=qkv.device)
    if options.window is not None and options.window < room:
        position = position[: options.window] + (length + 1 - options.window).clamp(min=0)
        cache = cache.index_select(3, position)
    start = 0 if options.document_start is None else options.document_start.view(-1, 1, 1, 1)
    hidden = (position > length) | (position < start).view(-1, 1, 1, len(position))
    keys, values = cache.masked_fill(hidden.mT, 0).float()
    logits = query.reshape(samples, groups, -1, channels).float() @ keys.mT * options.scale
    logits = capped(logits, options.soft_cap)
    if options.alibi_slopes is not None:
        logits -= options.alibi_slopes.view(groups, -1, 1) * (length - position)
    mixed = logits.masked_fill(hidden, -math.inf).softmax(-1) @ values
    return mixed.view(samples, 1, -1).to(qkv.dtype)
