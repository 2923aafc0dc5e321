"""LayerNorm and RMSNorm, alone or after bias, dropout and residual."""

import torch
from torch import Tensor

from megatron.kernels.philox import Dropout
from megatron.kernels.reference.column_sums import add_column_sums
from megatron.kernels.reference.dropout import dropout_add_backward, dropout_add_forward
from megatron.kernels.reference.elementwise import gain_of, with_bias


def norm_forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, centre: bool, plus_one: bool = False
) -> tuple[Tensor, Tensor | None, Tensor]:
    """LayerNorm over the last axis, or RMSNorm without `centre`.

    With `plus_one`, the gain is the weight plus one. Returns the result in the weight's dtype, and
    each row's mean and inverse deviation.
    """
    mean = x.float().mean(-1) if centre else None
    centred = x.float() if mean is None else x - mean.unsqueeze(-1)
    rstd = (centred.square().mean(-1) + eps).rsqrt()
    y = with_bias(centred * rstd.unsqueeze(-1) * gain_of(weight, plus_one), bias)
    return y.to(weight.dtype), mean, rstd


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
    """The gradient of x, plus `grad_skip`, which came round the norm. Both have x's dtype."""
    rstd = rstd.unsqueeze(-1)
    normed = (x if mean is None else x - mean.unsqueeze(-1)) * rstd
    add_column_sums(weight_sum, grad * normed)
    if bias_sum is not None:
        add_column_sums(bias_sum, grad)
    scaled = grad.float() * gain_of(weight, plus_one)
    grad_x = scaled - normed * (scaled * normed).mean(-1, keepdim=True)
    if mean is not None:
        grad_x -= scaled.mean(-1, keepdim=True)
    return with_bias(grad_x * rstd, grad_skip).to(x.dtype)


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
    """The result of `dropout_add_forward`, and then those of `norm_forward` on it."""
    summed = dropout_add_forward(x, x_bias, residual, dropout)
    return summed, *norm_forward(summed, weight, bias, eps, centre, plus_one)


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
    """The gradients of the residual and of x, which may be one tensor."""
    inputs = grad, grad_skip, summed, weight, mean, rstd
    grad_summed = norm_backward(*inputs, weight_sum, bias_sum, plus_one)
    return grad_summed, dropout_add_backward(grad_summed, dropout, dtype, x_bias_sum)
