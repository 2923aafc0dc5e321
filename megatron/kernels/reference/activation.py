"""Bias and activation, gated or not."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron.kernels.reference.column_sums import add_column_sums
from megatron.kernels.reference.elementwise import with_bias
from megatron.kernels.specs import Activation

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "gelu_erf": F.gelu,
    "relu": F.relu,
    "squared_relu": lambda x: F.relu(x).square(),
    "silu": F.silu,
    "identity": lambda x: x,
}
#: From the result's gradient and the input, to the input's gradient.
_DERIVATIVES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "gelu_tanh": lambda grad, x: torch.ops.aten.gelu_backward(grad, x, approximate="tanh"),
    "gelu_erf": torch.ops.aten.gelu_backward,
    "relu": lambda grad, x: torch.ops.aten.threshold_backward(grad, x, 0),
    "squared_relu": lambda grad, x: 2 * grad * F.relu(x),
    "silu": torch.ops.aten.silu_backward,
    "identity": lambda grad, x: grad.clone(),
}


def activation_forward(x: Tensor, bias: Tensor | None, activation: Activation) -> Tensor:
    """activation(x + bias). A gated one has half as many columns as x."""
    return _activate(with_bias(x, bias), activation).to(x.dtype)


def activation_backward(
    grad: Tensor, x: Tensor, bias: Tensor | None, activation: Activation, bias_sum: Tensor | None
) -> Tensor:
    """The gradient of x, whose rows are also added to `bias_sum`."""
    biased, grad, derivative = with_bias(x, bias), grad.float(), _DERIVATIVES[activation.function]
    if activation.gated:
        gate, up = biased[..., 0::2], biased[..., 1::2]
        grads = derivative(grad * up, gate), grad * _FUNCTIONS[activation.function](gate)
        grad_x = torch.stack(grads, dim=-1).flatten(-2)
    else:
        grad_x = derivative(grad, biased)
    if bias_sum is not None:
        add_column_sums(bias_sum, grad_x)
    return grad_x.to(x.dtype)


def _activate(x: Tensor, activation: Activation) -> Tensor:
    function = _FUNCTIONS[activation.function]
    return function(x[..., 0::2]) * x[..., 1::2] if activation.gated else function(x)
