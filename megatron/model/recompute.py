"""Trades a tensor that backward needs for the one cheap pass that makes it again."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

Remake = Callable[[], Tensor]

_KEEPING = nullcontext()


def recompute_output(x: Tensor, remake: Remake, wanted: bool) -> AbstractContextManager[None]:
    """What runs in this context saves `remake` in the place of x."""
    if not (wanted and torch.is_grad_enabled()):
        return _KEEPING
    identity = id(x)  # autograd keeps the hooks, so they must not keep x

    def pack(saved: Tensor) -> Remake:
        return remake if id(saved) == identity else saved.detach().detach

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed())
