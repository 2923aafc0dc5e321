"""Trades a tensor that backward needs for the one cheap pass that computes it again."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

_KEEPING = nullcontext()


def recompute_output(
    x: Tensor, compute: Callable[[], Tensor], wanted: bool
) -> AbstractContextManager[None]:
    """A context in which autograd saves `compute` wherever it would save x."""
    if not (wanted and torch.is_grad_enabled()):
        return _KEEPING
    identity = id(x)  # autograd keeps the hooks, so they must not keep x

    def pack(saved: Tensor) -> Callable[[], Tensor]:
        return compute if id(saved) == identity else saved.detach().detach

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed())
