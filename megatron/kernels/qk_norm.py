"""The norms of the queries and keys in a fused QKV projection, as one node of autograd's graph."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from megatron.kernels.dispatch import backend
from megatron.kernels.function import Function
from megatron.kernels.gradients import accumulate
from megatron.kernels.specs import QKNorm

_AllReduce = Callable[[Tensor], Tensor]


def norm_queries_and_keys(
    qkv: Tensor,
    weights: tuple[Tensor, Tensor],
    biases: tuple[Tensor | None, Tensor | None],
    norm: QKNorm,
    all_reduce: _AllReduce,
) -> Tensor:
    """The fused projection with its queries and keys normalised. Each pair has the queries' first.

    If ranks share the norm, `all_reduce` sums its statistics over them, once in each pass.
    """
    return _QKNorm.apply(qkv.contiguous(), *weights, *biases, norm, all_reduce)


class _QKNorm(Function):
    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        q_weight: Tensor,
        k_weight: Tensor,
        q_bias: Tensor | None,
        k_bias: Tensor | None,
        norm: QKNorm,
        all_reduce: _AllReduce,
    ) -> Tensor:
        kernels, weights = backend(qkv), (q_weight, k_weight, q_bias, k_bias)
        moments = all_reduce(kernels.qk_norm_moments(qkv, norm)) if norm.ranks > 1 else None
        ctx.save_for_backward(qkv, moments)
        ctx.call = weights, norm, all_reduce
        return kernels.qk_norm_forward(qkv, *weights, moments, norm)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (qkv, moments), (weights, norm, all_reduce) = ctx.saved_tensors, ctx.call
        kernels, inputs = backend(qkv), (grad.contiguous(), qkv, *weights[:2], moments, norm)
        projections = all_reduce(kernels.qk_norm_projections(*inputs)) if norm.ranks > 1 else None
        trained = [w if w is not None and w.requires_grad else None for w in weights]
        run = partial(kernels.qk_norm_backward, *inputs, projections)
        return *accumulate(trained, run), None, None
