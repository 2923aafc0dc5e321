"""Takes tokens to their experts and back, across the EP ranks. No token is dropped.

A rank sorts its tokens' choices by expert, so the rows for each other rank are one run. What
arrives is sorted by sender first, and is sorted again by expert. Only the host can start a message
of an uneven size, so under EP it must read the counts: a layer's one wait for the device.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megatron import kernels
from megatron.kernels.function import Function
from megatron.parallel.group import Group, Wait, no_wait
from megatron.parallel.residual import Pending


class Dispatch:
    """One micro-batch's way to a layer's experts and back. All EP ranks make it together."""

    #: int32: where each of this rank's experts' rows end.
    ends: Tensor

    def __init__(self, choices: Tensor, experts: int, group: Group) -> None:
        """`choices` is int64 [token, choice], among all the layer's `experts`."""
        self._group, sort = group, kernels.backend(choices).sort_by_expert
        self._places, self.ends = sort(choices, experts)
        self._regrouping: Tensor | None = None
        if group.size == 1:
            return
        sent = self.ends.diff(prepend=self.ends.new_zeros(1)).view(group.size, -1)
        group.start_all_to_all(received := torch.empty_like(sent), sent)()
        self._sends, self._receives = torch.stack([sent, received]).sum(2).tolist()
        if (own := experts // group.size) == 1:
            self.ends = received.sum(0, dtype=torch.int32)
            return
        runs = torch.repeat_interleave(received.flatten(), output_size=sum(self._receives))
        self._regrouping, self.ends = sort(runs.long().unsqueeze(1) % own, own)

    def start(self, x: Tensor) -> Pending:
        """From x [token, column] to the rows of this rank's experts."""
        rows = kernels.permute(x, self._places)
        if self._group.size == 1:
            return lambda: rows
        arrived, places = _start(rows, self._group, self._sends, self._receives), self._regrouping
        return arrived if places is None else lambda: kernels.permute(arrived(), places)

    def combine(self, rows: Tensor, weights: Tensor) -> Tensor:
        """From the experts' results to each token's sum of them, by `weights` [token, choice]."""
        if self._regrouping is not None:
            rows = kernels.unpermute(rows, self._regrouping)
        if self._group.size > 1:
            rows = _start(rows, self._group, self._receives, self._sends)()
        return kernels.unpermute(rows, self._places, weights)


class _Flight:
    """An all-to-all, and in backward its reverse."""

    def __init__(self, group: Group, sends: Sequence[int], receives: Sequence[int]) -> None:
        self._group, self._counts = group, (receives, sends)
        self._wait: Wait = no_wait
        self._arriving: list[Tensor] = []

    def start(self, rows: Tensor) -> Tensor:
        """Sends the rows, and gives the tensor that the others' are yet to fill."""
        out = rows.new_empty(sum(self._counts[0]), rows.shape[1])
        self._wait = self._group.start_all_to_all(out, rows.contiguous(), *self._counts)
        self._counts, self._arriving = self._counts[::-1], [out]
        return out

    def finish(self) -> Tensor:
        self._wait()
        self._wait = no_wait
        return self._arriving.pop()


def _start(rows: Tensor, group: Group, sends: Sequence[int], receives: Sequence[int]) -> Pending:
    """Whatever runs before the result is asked for hides the message, in backward as well.

    Autograd takes operations in reverse order. So the wait's backward starts the gradients on their
    way, and the start's backward waits for them.
    """
    flight = _Flight(group, sends, receives)
    leaving = [_Start.apply(rows, flight)]
    return lambda: _Finish.apply(leaving.pop(), flight)


class _Start(Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, flight: _Flight) -> Tensor:
        ctx.flight = flight
        flight.start(rows)
        return rows

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Any:
        return ctx.flight.finish(), None


class _Finish(Function):
    @staticmethod
    def forward(ctx: Any, _: Tensor, flight: _Flight) -> Tensor:
        ctx.flight = flight
        return flight.finish()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return ctx.flight.start(grad), None
