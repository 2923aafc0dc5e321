"""Lets a kernel add a weight's gradient straight into the optimizer's flat buffer."""

from collections.abc import Callable

import torch
from torch import Tensor


def gradient_sum(weight: Tensor | None) -> Tensor | None:
    """The float32 buffer that a kernel adds this weight's gradient to. Pass it to `hand_over`."""
    if weight is None:
        return None
    flat = getattr(weight, "main_grad", None)
    if flat is not None and flat.dtype == torch.float32:
        return flat
    return torch.zeros_like(weight, dtype=torch.float32)


def hand_over(weight: Tensor | None, total: Tensor | None) -> Tensor | None:
    """What backward returns for the weight: nothing, if the flat buffer takes its gradient."""
    flat = getattr(weight, "main_grad", None)
    if weight is None or total is None or total is flat or not weight.requires_grad:
        return None
    deferred_sums.finish()
    if flat is None:
        return total.to(weight.dtype)
    flat += total
    return None


class DeferredSums:
    """A context in which a GPU leaves the last step of its column sums to one launch."""

    def __init__(self) -> None:
        self._is_open = False
        #: Each total with its partial sums, by the total's identity.
        self._pending: dict[int, tuple[Tensor, Tensor]] = {}
        self._add_all: Callable[[list[tuple[Tensor, Tensor]]], None] | None = None

    def __enter__(self) -> None:
        self._is_open = True

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self._is_open = False
        if error is None:
            self.finish()
        self._pending.clear()

    def add(
        self,
        total: Tensor,
        partial_sums: Tensor,
        add_all: Callable[[list[tuple[Tensor, Tensor]]], None],
    ) -> None:
        if id(total) in self._pending:  # One launch must not add to a total twice.
            self.finish()
        self._pending[id(total)], self._add_all = (total, partial_sums), add_all
        if not self._is_open:
            self.finish()

    def finish(self) -> None:
        if self._pending and self._add_all:
            pending, self._pending = list(self._pending.values()), {}
            self._add_all(pending)


deferred_sums = DeferredSums()
