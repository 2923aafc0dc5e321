"""The base of our autograd functions."""

import torch


class Function(torch.autograd.Function):
    """`apply` goes straight to C++. torch's wrapper doubles its cost, for functorch's sake."""

    def __init_subclass__(cls) -> None:
        cls.apply = super(torch.autograd.Function, cls).apply  # type: ignore[misc, method-assign]
