"""Attention as two matrix products round a fused softmax. It stores the probabilities."""

from collections.abc import Sequence

import torch
from torch import Tensor

from megatron.kernels.attention.kernel import AttentionKernel
from megatron.kernels.dispatch import backend
from megatron.kernels.matmul import matmul
from megatron.kernels.specs import QKV, AttentionOptions


class SoftmaxAttention(AttentionKernel):
    """The plainest kernel: it takes any call, in memory quadratic in the sequence.

    A group's query heads are stacked as one matrix, so its keys are not repeated for each. A soft
    cap is plain PyTorch on the products, which backward computes again for its derivative.
    """

    name = "softmax"

    def forward(self, inputs: QKV, options: AttentionOptions) -> Sequence[Tensor]:
        query, key, value = inputs
        samples, queries, heads, _ = query.shape
        _, keys, groups, _ = key.shape
        products = _float32_product(_stacked(query, groups), _stacked(key, groups).mT)
        if options.soft_cap:
            limit = options.soft_cap / options.scale
            products.div_(limit).tanh_().mul_(limit)
        probabilities, dropped = backend(query).softmax_forward(
            products.view(samples, heads, queries, keys), options, keys - queries
        )
        probabilities = probabilities.to(query.dtype)
        dropped = dropped.to(query.dtype) if options.dropout else probabilities
        mixed = matmul(dropped.view_as(products), _stacked(value, groups))
        return _unstacked(mixed, query).contiguous(), probabilities

    def backward(
        self,
        grad: Tensor,
        inputs: QKV,
        kept: Sequence[Tensor],
        options: AttentionOptions,
        into: QKV | None,
    ) -> QKV:
        query, key, value = inputs
        probabilities, groups = kept[1], key.shape[2]
        grad = _stacked(grad, groups)
        grad_dropped = matmul(grad, _stacked(value, groups).mT)
        results = backend(query).softmax_backward(
            grad_dropped.view_as(probabilities),
            probabilities,
            options,
            key.shape[1] - query.shape[1],
        )
        grad_products, dropped = (x.view_as(grad_dropped) for x in results)
        if options.soft_cap:
            grad_products *= _cap_slopes(query, key, options.soft_cap / options.scale)
        return (
            _unstacked(matmul(grad_products, _stacked(key, groups)), query),
            _unstacked(matmul(grad_products.mT, _stacked(query, groups)), key),
            _unstacked(matmul(dropped.mT, grad), value),
        )


def _cap_slopes(query: Tensor, key: Tensor, limit: float) -> Tensor:
    """The derivative of limit * tanh(x / limit) at each product x."""
    groups = key.shape[2]
    products = _float32_product(_stacked(query, groups), _stacked(key, groups).mT)
    return products.div_(limit).cosh_().pow_(-2)


def _float32_product(a: Tensor, b: Tensor) -> Tensor:
    """a @ b in float32. In 16 bits a trained model's q.k overflows, or loses its differences."""
    if a.is_cuda and a.dtype != torch.float32:
        return torch.bmm(a, b, out_dtype=torch.float32)
    return torch.bmm(a.float(), b.float())


def _stacked(x: Tensor, groups: int) -> Tensor:
    """The heads as [sample * group, head in the group * position, channel]."""
    samples, positions, heads, channels = x.shape
    return x.transpose(1, 2).reshape(samples * groups, heads // groups * positions, channels)


def _unstacked(x: Tensor, like: Tensor) -> Tensor:
    samples, positions, heads, channels = like.shape
    return x.view(samples, heads, positions, channels).transpose(1, 2)
