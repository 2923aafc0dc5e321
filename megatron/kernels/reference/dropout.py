"""Bias, dropout and residual."""

import torch
from torch import Tensor

from megatron.kernels.philox import Dropout, hidden_keep_mask
from megatron.kernels.reference.column_sums import add_column_sums
from megatron.kernels.reference.elementwise import with_bias


def dropout_add_forward(
    x: Tensor, bias: Tensor | None, residual: Tensor | None, dropout: Dropout | None
) -> Tensor:
    """residual + dropout(x + bias) for x [sample, position, channel], in the residual's dtype."""
    y = _drop_hidden(with_bias(x, bias), dropout)
    return y.to(x.dtype) if residual is None else (y + residual).to(residual.dtype)


def dropout_add_backward(
    grad: Tensor, dropout: Dropout | None, dtype: torch.dtype, bias_sum: Tensor | None
) -> Tensor:
    """The gradient of x, in x's `dtype`. It may be `grad` itself."""
    grad_x = _drop_hidden(grad.float(), dropout)
    if bias_sum is not None:
        add_column_sums(bias_sum, grad_x)
    return grad_x.to(dtype)


def _drop_hidden(x: Tensor, dropout: Dropout | None) -> Tensor:
    return x if dropout is None else torch.where(hidden_keep_mask(dropout, x), x * dropout.gain, 0)
