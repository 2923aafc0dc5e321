"""Attention in our own tiled kernels: every mask and dtype, in memory linear in the sequence.

Its dropout is the same on any layout, and its gradients repeat bit for bit.
"""

from typing import Any

import torch
from torch import Tensor

from megatron.kernels.dispatch import body
from megatron.kernels.specs import Scores

#: The tiles of a wider head would not fit in shared memory.
WIDEST_HEAD = 256


def triton_attention(query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> Tensor:
    adjacent_channels = (x if x.stride(3) == 1 else x.contiguous() for x in (query, key, value))
    return _TritonAttention.apply(*adjacent_channels, scores)


class _TritonAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> Tensor:
        out, log_totals = body(query).attention_forward(query, key, value, scores)
        ctx.save_for_backward(query, key, value, out, log_totals)
        ctx.scores = scores
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        grads = body(grad).attention_backward(grad.contiguous(), *ctx.saved_tensors, ctx.scores)
        return *grads, None
