"""The one way by which a weight's gradient reaches its bucket.

A weight that an optimizer owns has a `main_grad`, which is a view of its bucket. Every backward
pass, of a linear layer, a fused kernel or a plain torch operation, hands `accumulate` a function
that adds to such buffers. So no gradient exists outside its bucket for long, and a zero-bubble
schedule can postpone any of them.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor


def accumulate(weights: Sequence[Tensor | None], add_to: Callable[..., Any]) -> tuple[Any, ...]:
    """Calls `add_to` with the gradient buffers of these weights.

    Returns its result, and then what backward should return for each weight: nothing, if an
    optimizer owns them all. A matrix that is `postponed` gets the call later, without a result.
    """
    totals = []
    for weight in weights:
        if (total := getattr(weight, "main_grad", None)) is None and weight is not None:
            return _through_autograd(weights, add_to)
        totals.append(total)
    if (later := getattr(weight, "postponed", None)) is not None:
        return later.append(partial(add_to, total)), None
    return add_to(*totals), *(None,) * len(totals)


def _through_autograd(weights: Sequence[Any], add_to: Callable[..., Any]) -> tuple[Any, ...]:
    totals = [None if w is None else torch.zeros_like(w, dtype=torch.float32) for w in weights]
    result = add_to(*totals)
    if any(w is not None and w.requires_grad for w in weights):
        deferred_sums.finish()
    pairs = zip(weights, totals, strict=True)
    return result, *(t.to(w.dtype) if t is not None and w.requires_grad else None for w, t in pairs)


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
