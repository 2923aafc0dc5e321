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
    """Calls `add_to` with each weight's gradient buffer.

    Returns its result, and then what backward should return for each weight: nothing, unless no
    optimizer owns it. A lone weight that is `postponed` gets the call later, without a result.
    """
    totals = [getattr(weight, "main_grad", None) for weight in weights]
    unowned = [n for n, total in enumerate(totals) if total is None and weights[n] is not None]
    grads: list[Tensor | None] = [None] * len(weights)
    if not unowned:
        if len(weights) == 1 and (later := getattr(weights[0], "postponed", None)) is not None:
            return later.append(partial(add_to, *totals)), None
        return add_to(*totals), *grads
    owners: Any = weights
    for n in unowned:
        totals[n] = torch.zeros_like(owners[n], dtype=torch.float32)
    result = add_to(*totals)
    for n in (n for n in unowned if owners[n].requires_grad):
        deferred_sums.finish()
        grads[n] = totals[n].to(owners[n].dtype)  # type: ignore[union-attr]
    return result, *grads


def accumulate_autograd_gradient(weight: Tensor) -> None:
    """A hook for what plain torch operations leave in `.grad`."""
    if (grad := weight.grad) is not None and getattr(weight, "main_grad", None) is not None:
        weight.grad = None
        accumulate([weight], lambda total: total.add_(grad))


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
