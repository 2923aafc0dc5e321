"""The end of a residual branch in one pass. The mask is drawn again in backward, never stored."""

from functools import partial
from typing import Any

from torch import Tensor

from megatron.kernels.dispatch import backend
from megatron.kernels.function import Function
from megatron.kernels.gradients import accumulate
from megatron.kernels.philox import Dropout


def bias_dropout_add(
    x: Tensor, bias: Tensor | None, residual: Tensor | None, dropout: Dropout | None
) -> Tensor:
    """residual + dropout(x + bias), for x [sample, position, channel]. The residual may be fp32."""
    if bias is None and residual is None and dropout is None:
        return x
    residual = None if residual is None else residual.contiguous()
    return _BiasDropoutAdd.apply(x.contiguous(), bias, residual, dropout)


class _BiasDropoutAdd(Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bias: Tensor | None, residual: Tensor | None, dropout: Dropout | None
    ) -> Tensor:
        ctx.bias, ctx.dropout, ctx.dtype = bias, dropout, x.dtype
        return backend(x).dropout_add_forward(x, bias, residual, dropout)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        grad = grad.contiguous()
        run = partial(backend(grad).dropout_add_backward, grad, ctx.dropout, ctx.dtype)
        return *accumulate([ctx.bias], run), grad if ctx.needs_input_grad[2] else None, None
