"""The MLP's bias and nonlinearity in one pass."""

from functools import partial
from typing import Any

from torch import Tensor

from megatron.kernels.dispatch import backend
from megatron.kernels.function import Function
from megatron.kernels.gradients import accumulate
from megatron.kernels.specs import Activation


def bias_activation(x: Tensor, bias: Tensor | None, activation: Activation) -> Tensor:
    """activation(x + bias). A gated activation halves the last axis."""
    return _BiasActivation.apply(x.contiguous(), bias, activation)


class _BiasActivation(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, activation: Activation) -> Tensor:
        ctx.save_for_backward(x)
        ctx.bias, ctx.activation = bias, activation
        return backend(x).activation_forward(x, bias, activation)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (x,) = ctx.saved_tensors
        run = partial(
            backend(x).activation_backward, grad.contiguous(), x, ctx.bias, ctx.activation
        )
        return *accumulate([ctx.bias], run), None
