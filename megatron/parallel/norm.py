"""A norm over columns that the tensor-parallel ranks share out. Only its sums travel."""

from typing import Any

import torch
from torch import Tensor

from megatron.kernels.function import Function
from megatron.kernels.gradients import accumulate
from megatron.parallel.group import Group


def sharded_norm(
    x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, plus_one: bool, group: Group
) -> Tensor:
    """LayerNorm over all ranks' last dimensions, or RMSNorm if there is no bias."""
    return _ShardedNorm.apply(x.contiguous(), weight, bias, eps, plus_one, group)


class _ShardedNorm(Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        eps: float,
        plus_one: bool,
        group: Group,
    ) -> Tensor:
        wide = x.float()
        mean, square = _means(wide, wide, group, centre=bias is not None)
        rstd = (square - mean * mean).clamp_(min=0).add_(eps).rsqrt_()
        ctx.save_for_backward(x, mean, rstd)
        ctx.operands = weight, bias, plus_one, group
        y = (wide - mean).mul_(rstd).mul_(weight.float() + plus_one)
        return (y if bias is None else y.add_(bias)).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (x, mean, rstd), (weight, bias, plus_one, group) = ctx.saved_tensors, ctx.operands
        unit = (x - mean).mul_(rstd)

        def add_to(of_weight: Tensor, of_bias: Tensor | None) -> None:
            of_weight += (grad * unit).flatten(0, -2).sum(0)
            if of_bias is not None:
                of_bias += grad.flatten(0, -2).sum(0, dtype=torch.float32)

        _, *of_weights = accumulate((weight, bias), add_to)
        scaled = grad * (weight.float() + plus_one)
        shift, along = _means(scaled, unit, group, centre=bias is not None)
        grad_x = scaled.sub_(shift).addcmul_(unit, along, value=-1).mul_(rstd)
        return grad_x.to(x.dtype), *of_weights, None, None, None


def _means(a: Tensor, b: Tensor, group: Group, *, centre: bool) -> tuple[Tensor, ...]:
    """The means of a, or zeros if it does not `centre`, and of a * b, over all ranks' columns."""
    products = (a * b).sum(-1, keepdim=True)
    sums = a.sum(-1, keepdim=True) if centre else torch.zeros_like(products)
    return group.all_reduce(torch.stack([sums, products])).div_(a.shape[-1] * group.size).unbind()
