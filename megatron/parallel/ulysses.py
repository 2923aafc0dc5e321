"""The all-to-all form of context parallelism (DeepSpeed-Ulysses, Jacobs et al., 2023).

Each rank swaps its positions of all heads for all positions of its share of the heads. Attention is
then an ordinary call, with any mask and any kernel, and a second swap brings its output back.

The next layer keeps that output by position, and the kernel's backward needs it by head. So
backward swaps it once more, where keeping both would add a tenth to a block's activations.
"""

from typing import Any

import torch
from torch import Tensor

from megatron.kernels import AttentionOptions, Heads, split_heads
from megatron.kernels.attention.choice import KernelChoice, kernel_for
from megatron.kernels.attention.function import fused_gradient
from megatron.kernels.function import Function
from megatron.parallel.context import chunks_by_rank, joined
from megatron.parallel.group import Group


def ulysses_attention(
    qkv: Tensor,
    heads: Heads,
    options: AttentionOptions,
    choice: KernelChoice,
    group: Group,
    recomputes: bool = False,
) -> Tensor:
    """`kernels.self_attention` for a rank whose `qkv` holds its two chunks end to end.

    `options` describes the whole sequence, and `heads` all that `qkv` has.
    """
    own, slopes = group.share(heads.groups * heads.sharing), options.alibi_slopes
    options = options._replace(
        first_head=options.first_head + own.start,
        alibi_slopes=None if slopes is None else slopes[own.start : own.stop],
    )
    heads = heads._replace(groups=heads.groups // group.size)
    return _UlyssesAttention.apply(qkv, heads, options, choice, group, recomputes)


class _UlyssesAttention(Function):
    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        heads: Heads,
        options: AttentionOptions,
        choice: KernelChoice,
        group: Group,
        recomputes: bool,
    ) -> Tensor:
        inputs = split_heads(_by_head(qkv, group), heads)
        kernel = kernel_for(inputs, options, choice)
        mixed, *rest = kernel.forward(inputs, options)
        out = _by_position(mixed.flatten(2), group)
        ctx.save_for_backward(*inputs, *(() if recomputes else (out, *rest)))
        ctx.call = kernel, heads, options, group
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        kernel, heads, options, group = ctx.call
        saved = ctx.saved_tensors
        inputs, kept = saved[:3], list(saved[3:])
        if kept:
            kept[0] = _by_head(kept[0], group).view_as(inputs[0])
        grad = fused_gradient(kernel, _by_head(grad, group), inputs, kept, heads, options)
        del kept
        return _by_position(grad, group), None, None, None, None, None


def _by_head(x: Tensor, group: Group) -> Tensor:
    """From [sample, position / ranks, column] to [sample, position, column / ranks]."""
    samples, held, _ = x.shape
    parts = x.reshape(samples, 2, held // 2, group.size, -1).permute(3, 1, 0, 2, 4)
    return joined(_swapped(parts.contiguous().flatten(0, 1), group).unbind())


def _by_position(x: Tensor, group: Group) -> Tensor:
    """The inverse of `_by_head`."""
    parts = _swapped(torch.stack(chunks_by_rank(x, group.size)), group)
    by_column = parts.unflatten(0, (group.size, 2)).permute(2, 1, 3, 0, 4).contiguous()
    return by_column.view(len(x), x.shape[1] // group.size, -1)


def _swapped(parts: Tensor, group: Group) -> Tensor:
    """Takes two chunks for each rank, and gives two from each."""
    received = torch.empty_like(parts)
    group.start_all_to_all(received, parts)()
    return received
