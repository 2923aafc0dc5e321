"""Bias, dropout and residual."""

import torch
from torch import Tensor

from megatron.kernels.cpu.column_sums import add_column_sums, partials_for
from megatron.kernels.heap import allocate
from megatron.kernels.native import expect, launch
from megatron.kernels.philox import Dropout


def dropout_add_forward(
    x: Tensor, bias: Tensor | None, residual: Tensor | None, dropout: Dropout | None
) -> Tensor:
    samples, positions, columns = x.shape
    expect(x.shape, x, residual)
    expect((columns,), bias)
    y = allocate(x if residual is None else residual)
    launch("dropout_add_forward", y, x, bias, residual, samples, positions, columns, dropout)
    return y


def dropout_add_backward(
    grad: Tensor, dropout: Dropout | None, dtype: torch.dtype, bias_sum: Tensor | None
) -> Tensor:
    if dropout is None and dtype == grad.dtype:
        if bias_sum is not None:
            add_column_sums(bias_sum, grad)
        return grad
    samples, positions, columns = grad.shape
    grad_x = allocate(grad, dtype=dtype)
    expect(grad.shape, grad, grad_x)
    expect((columns,), bias_sum)
    partials = partials_for(grad, samples * positions, columns, wanted=bias_sum is not None)
    launch("dropout_add_backward", grad_x, bias_sum, grad, *grad.shape, dropout, *partials)
    return grad_x
