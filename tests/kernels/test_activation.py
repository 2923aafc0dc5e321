import math

import pytest
import torch

from megatron.kernels import Activation, bias_activation
from tests.kernels.compare import assert_same_function, randn

FORMULAS = {
    "gelu_tanh": lambda x: x / 2 * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh()),
    "gelu_erf": lambda x: x / 2 * (1 + (x / math.sqrt(2)).erf()),
    "relu": lambda x: x * (x > 0),
    "squared_relu": lambda x: x * x * (x > 0),
    "silu": lambda x: x * x.sigmoid(),
    "identity": lambda x: x + 0,
}


def check_activation(x, bias, activation):
    def oracle(x, bias):
        x, formula = x if bias is None else x + bias, FORMULAS[activation.function]
        if not activation.gated:
            return formula(x)
        gate, up = x.unflatten(-1, (-1, 2)).unbind(-1)
        return formula(gate) * up

    assert_same_function(lambda x, bias: bias_activation(x, bias, activation), oracle, x, bias)


@pytest.mark.parametrize("function", FORMULAS)
@pytest.mark.parametrize("gated", [False, True])
def test_activation_and_its_gradients(device, dtype, function, gated):
    # The widths end in the first and in the second vector of a gated pair.
    for shape, biased in [((2, 35, 70), True), ((3, 62), True), ((5, 2), False)]:
        x = randn(*shape, dtype=dtype, device=device, scale=2)
        bias = randn(shape[-1], dtype=dtype, device=device) if biased else None
        check_activation(x, bias, Activation(function, gated))


@pytest.mark.parametrize("function", FORMULAS)
@pytest.mark.parametrize("reach", [0.01, 1, 8, 200, 60000])
def test_small_and_large_inputs(device, function, reach):
    x = torch.linspace(-reach, reach, 1001, device=device).unsqueeze(0)
    check_activation(x, None, Activation(function))


@pytest.mark.parametrize("function", FORMULAS)
def test_overflow_stays_visible(backend, dtype, function):
    kernels, device = backend
    bad = torch.tensor([[math.nan, math.inf]], dtype=dtype, device=device)
    activation, ones = Activation(function), torch.ones_like(bad)
    assert not kernels.activation_forward(bad, None, activation).isfinite().any()
    assert not kernels.activation_backward(bad, ones, None, activation, None).isfinite().any()
