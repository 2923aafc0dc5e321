"""LayerNorm and RMSNorm, alone or after bias, dropout and residual."""

import torch
from torch import Tensor

from megatron.kernels.cpu.column_sums import as_matrix, partials_for
from megatron.kernels.heap import allocate
from megatron.kernels.native import FLOAT32, expect, launch
from megatron.kernels.philox import Dropout


def norm_forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, centre: bool, plus_one: bool = False
) -> tuple[Tensor, Tensor | None, Tensor]:
    rows, columns = as_matrix(x)
    expect((columns,), weight, bias)
    y = allocate(x, dtype=weight.dtype)
    rstd = x.new_empty(x.shape[:-1], dtype=torch.float32)
    mean = torch.empty_like(rstd) if centre else None
    launch("norm_forward", y, mean, rstd, x, weight, bias, rows, columns, eps, plus_one)
    return y, mean, rstd


def norm_backward(
    grad: Tensor,
    grad_skip: Tensor | None,
    x: Tensor,
    weight: Tensor,
    mean: Tensor | None,
    rstd: Tensor,
    weight_sum: Tensor,
    bias_sum: Tensor | None,
    plus_one: bool = False,
) -> Tensor:
    rows, columns = as_matrix(x)
    expect(x.shape, grad, grad_skip)
    expect((columns,), weight, weight_sum, bias_sum)
    expect(x.shape[:-1], mean, rstd, dtypes=FLOAT32)
    grad_x = allocate(x)
    inputs = grad, grad_skip, x, weight, mean, rstd
    partials = partials_for(x, rows, 2 * columns)
    outputs = grad_x, weight_sum, bias_sum
    launch("norm_backward", *outputs, *inputs, rows, columns, *partials, plus_one)
    return grad_x


def dropout_add_norm_forward(
    x: Tensor,
    x_bias: Tensor | None,
    residual: Tensor,
    dropout: Dropout | None,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    centre: bool,
    plus_one: bool = False,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
    shape = samples, positions, columns = x.shape
    expect(shape, x, residual)
    expect((columns,), x_bias, weight, bias)
    summed, y = allocate(residual), allocate(x, dtype=weight.dtype)
    rstd = x.new_empty(samples, positions, dtype=torch.float32)
    mean = torch.empty_like(rstd) if centre else None
    outputs, inputs = (summed, y, mean, rstd), (x, x_bias, residual, weight, bias)
    launch("dropout_add_norm_forward", *outputs, *inputs, *shape, dropout, eps, plus_one)
    return outputs


def dropout_add_norm_backward(
    grad: Tensor,
    grad_skip: Tensor,
    summed: Tensor,
    weight: Tensor,
    mean: Tensor | None,
    rstd: Tensor,
    weight_sum: Tensor,
    bias_sum: Tensor | None,
    dropout: Dropout | None,
    dtype: torch.dtype,
    x_bias_sum: Tensor | None,
    plus_one: bool = False,
) -> tuple[Tensor, Tensor]:
    shape = samples, positions, columns = summed.shape
    grad_summed = allocate(summed)
    grad_x = allocate(summed, dtype=dtype) if dropout or dtype != summed.dtype else None
    expect(shape, grad, grad_skip, summed, grad_x)
    expect((columns,), weight, weight_sum, bias_sum, x_bias_sum)
    expect((samples, positions), mean, rstd, dtypes=FLOAT32)
    outputs = grad_summed, grad_x, weight_sum, bias_sum, x_bias_sum
    inputs = grad, grad_skip, summed, weight, mean, rstd
    partials = partials_for(summed, samples * positions, 3 * columns)
    launch("dropout_add_norm_backward", *outputs, *inputs, *shape, dropout, *partials, plus_one)
    return grad_summed, grad_summed if grad_x is None else grad_x
