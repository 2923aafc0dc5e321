"""Trades a tensor that backward needs for the one cheap pass that makes it again."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

Remake = Callable[[], Tensor]


@contextlib.contextmanager
def remade_in_backward(x: Tensor, remake: Remake, wanted: bool) -> Iterator[None]:
    """What runs in the block saves `remake` in the place of x."""
    if not (wanted and torch.is_grad_enabled()):
        yield
        return
    identity = id(x)  # autograd keeps the hooks, so they must not keep x

    def pack(saved: Tensor) -> Remake:
        return remake if id(saved) == identity else saved.detach().detach

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed()):
        yield
