"""Attention for one new token a sample."""

from torch import Tensor

from megatron.kernels.attention.tiled import TiledAttention
from megatron.kernels.cpu.rotary import unpack_heads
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
    (_, _, groups, _, channels), last = cache.shape, int(length)
    if cos is not None and sin is not None:
        cos, sin = cos[last:], sin[last:]
    query, key, value = unpack_heads(qkv, groups, channels, cos, sin, interleaved)
    keys, values = cache[:, :, :, : last + 1].transpose(2, 3)
    keys[:, last:], values[:, last:] = key, value
    if options.document_start is not None:
        options = options._replace(document_start=options.document_start.expand(-1, last + 1))
    return TiledAttention().forward((query, keys, values), options)[0].flatten(2)
