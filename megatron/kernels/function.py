"""The short ways into autograd, past the Python that torch puts round it."""

import torch
from torch import Tensor


class Function(torch.autograd.Function):
    """`apply` goes straight to C++. torch's wrapper doubles its cost, for functorch's sake."""

    def __init_subclass__(cls) -> None:
        cls.apply = super(torch.autograd.Function, cls).apply  # type: ignore[misc, method-assign]


def run_backward(output: Tensor, grad: Tensor) -> None:
    """`output.backward(grad)`. Handing the graph to autograd's thread would cost two wake-ups."""
    with torch.autograd.set_multithreading_enabled(False):
        torch.autograd.Variable._execution_engine.run_backward(
            (output,), (grad,), False, False, (), allow_unreachable=True, accumulate_grad=True
        )
