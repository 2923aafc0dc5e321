"""LayerNorm and RMSNorm."""

from typing import Any

import torch
from torch import Tensor

from megatron.kernels.dispatch import body
from megatron.kernels.gradients import gradient_sum, hand_over


def norm_and_skip(
    x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, *, centre: bool = True
) -> tuple[Tensor, Tensor]:
    """The norm of x, and x itself for a skip connection.

    Taking the skip from here lets one backward pass add both gradients.
    """
    return _Norm.apply(x.contiguous(), weight, bias, eps, centre)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, centre: bool
    ) -> tuple[Tensor, Tensor]:
        y, mean, rstd = body(x).norm_forward(x, weight, bias, eps, centre)
        ctx.save_for_backward(x, mean, rstd)
        ctx.weight, ctx.bias = weight, bias
        ctx.set_materialize_grads(False)
        return y, x

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, grad_skip: Tensor | None) -> Any:
        if grad is None:
            return grad_skip, None, None, None, None
        x, mean, rstd = ctx.saved_tensors
        weight_sum, bias_sum = gradient_sum(ctx.weight), gradient_sum(ctx.bias)
        grad_skip = None if grad_skip is None else grad_skip.contiguous()
        grad_x = body(x).norm_backward(
            grad.contiguous(), grad_skip, x, ctx.weight, mean, rstd, weight_sum, bias_sum
        )
        return grad_x, hand_over(ctx.weight, weight_sum), hand_over(ctx.bias, bias_sum), None, None
