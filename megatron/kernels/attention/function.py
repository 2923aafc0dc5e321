"""Everything between the QKV linear and the output linear, as one node of autograd's graph.

The kernels want queries, keys and values apart. Where views of the fused projection will do, they
read those, and our own kernels write through the same views of its gradient. Otherwise one pass
unpacks the heads and rotates them, and another packs their gradients and rotates them back.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from megatron.kernels.attention.choice import KernelChoice, kernel_for
from megatron.kernels.attention.kernel import AttentionKernel
from megatron.kernels.dispatch import backend
from megatron.kernels.function import Function
from megatron.kernels.heap import allocate
from megatron.kernels.rotary import rotary_tables
from megatron.kernels.specs import QKV, AttentionOptions, Heads


def self_attention(
    qkv: Tensor,
    heads: Heads,
    options: AttentionOptions,
    choice: KernelChoice | AttentionKernel = "auto",
    recomputes: bool = False,
) -> Tensor:
    """Causal self-attention from the fused QKV projection, as [sample, position, head * channel].

    If it `recomputes`, it keeps only the queries, keys and values for backward.
    """
    return _SelfAttention.apply(qkv, heads, options, choice, recomputes)


def attend(inputs: QKV, options: AttentionOptions, choice: KernelChoice = "auto") -> Tensor:
    """`self_attention` without gradients, from the results of `split_heads`."""
    return kernel_for(inputs, options, choice).forward(inputs, options)[0].flatten(2)


def split_heads(qkv: Tensor, heads: Heads) -> QKV:
    """The fused projection's queries, keys and values, ready for attention. They may be views."""
    if heads.are_views:
        return _views(qkv, heads)
    return backend(qkv).unpack_heads(qkv, heads.groups, heads.channels, *_rotation(qkv, heads))


class _SelfAttention(Function):
    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        heads: Heads,
        options: AttentionOptions,
        choice: KernelChoice | AttentionKernel,
        recomputes: bool,
    ) -> Tensor:
        inputs = split_heads(qkv.contiguous(), heads)
        kernel = kernel_for(inputs, options, choice) if isinstance(choice, str) else choice
        kept = kernel.forward(inputs, options)
        ctx.save_for_backward(*inputs, *(() if recomputes else kept))
        ctx.call = kernel, heads, options
        return kept[0].flatten(2)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        kernel, heads, options = ctx.call
        saved = ctx.saved_tensors
        grad_qkv = fused_gradient(kernel, grad, saved[:3], saved[3:], heads, options)
        return grad_qkv, None, None, None, None


def fused_gradient(
    kernel: AttentionKernel,
    grad: Tensor,
    inputs: QKV,
    kept: Sequence[Tensor],
    heads: Heads,
    options: AttentionOptions,
) -> Tensor:
    """The gradient of the fused projection. If nothing is `kept`, forward runs again."""
    kept = kept or kernel.forward(inputs, options)
    grad = grad.contiguous().view_as(inputs[0])
    if kernel.writes_in_place and heads.are_views:
        shape = *grad.shape[:2], heads.groups * (heads.sharing + 2) * heads.channels
        grad_qkv = allocate(grad, shape) if grad.is_cpu else grad.new_empty(*shape)
        kernel.backward(grad, inputs, kept, options, _views(grad_qkv, heads))
        return grad_qkv
    grads = kernel.backward(grad, inputs, kept, options, None)
    del kept
    return backend(grad).pack_heads(*grads, *_rotation(grad, heads))


def _views(qkv: Tensor, heads: Heads) -> Any:
    samples, positions, _ = qkv.shape
    if heads.sharing == 1:
        return qkv.view(samples, positions, heads.groups, 3, heads.channels).unbind(3)
    slots = qkv.view(samples, positions, heads.sharing + 2, heads.channels)
    return slots.split_with_sizes((heads.sharing, 1, 1), 2)


def _rotation(x: Tensor, heads: Heads) -> tuple[Tensor | None, Tensor | None, bool]:
    if (rotary := heads.rotary) is None:
        return None, None, False
    return *rotary_tables(rotary, x.shape[1], x.device), rotary.interleaved
