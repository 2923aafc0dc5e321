"""Attention for one new token a sample."""

import torch
from torch import Tensor

from megatron.kernels.cpu.rotary import turned_pairs
from megatron.kernels.native import FLOAT32, expect, launch
from megatron.kernels.specs import PAGE, AttentionOptions


def decode_attention(
    qkv: Tensor,
    cache: Tensor,
    table: Tensor,
    lengths: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    options: AttentionOptions,
    interleaved: bool = False,
) -> Tensor:
    (pages, _, groups, _, channels), (samples, width) = cache.shape, table.shape
    expect((pages, 2, groups, PAGE, channels), cache)
    expect((samples, width), table, dtypes=(torch.int64,))
    expect((samples,), lengths, dtypes=(torch.int64,))
    sharing, room = qkv.shape[2] // (groups * channels) - 2, width * PAGE
    expect((samples, 1, groups * (sharing + 2) * channels), qkv)
    expect((groups * sharing,), options.alibi_slopes, dtypes=FLOAT32)
    out = qkv.new_empty(samples, 1, groups * sharing * channels)
    tensors = out, qkv, cache, table, lengths, cos, sin, options.alibi_slopes
    sizes = (samples, groups, sharing, channels), pages, width, min(options.window or room, room)
    rotation = turned_pairs(cos, sin, room, channels), interleaved
    launch("decode_attention", *tensors, *sizes, *rotation, options.scale, options.soft_cap or 0)
    return out
