"""Bias and activation, gated or not."""

from torch import Tensor

from megatron.kernels.cpu.column_sums import as_matrix, partials_for
from megatron.kernels.heap import allocate
from megatron.kernels.native import expect, launch
from megatron.kernels.specs import Activation


def activation_forward(x: Tensor, bias: Tensor | None, activation: Activation) -> Tensor:
    rows, columns = as_matrix(x)
    expect((columns,), bias)
    outputs = _activation_outputs(columns, activation)
    y = allocate(x, (*x.shape[:-1], outputs))
    launch("activation_forward", y, x, bias, rows, outputs, *activation)
    return y


def activation_backward(
    grad: Tensor, x: Tensor, bias: Tensor | None, activation: Activation, bias_sum: Tensor | None
) -> Tensor:
    rows, columns = as_matrix(x)
    outputs = _activation_outputs(columns, activation)
    expect((columns,), bias, bias_sum)
    expect((*x.shape[:-1], outputs), grad)
    grad_x = allocate(x)
    partials = partials_for(x, rows, columns, wanted=bias_sum is not None)
    tensors = grad_x, bias_sum, grad, x, bias
    launch("activation_backward", *tensors, rows, outputs, *activation, *partials)
    return grad_x


def _activation_outputs(columns: int, activation: Activation) -> int:
    if activation.gated and columns % 2:
        raise ValueError(f"a gated activation needs pairs of columns, got {columns}")
    return columns // 2 if activation.gated else columns
