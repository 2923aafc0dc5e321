"""How the tensor-parallel ranks hold the [sample, position, hidden] tensor between linears."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from megatron.parallel.group import Group

#: Waits for a message, and returns its result.
Pending = Callable[[], Tensor]


@dataclass(frozen=True)
class ResidualStream:
    """Every rank holds all of it or, if `split`, its own positions (Korthikanti et al., 2022)."""

    group: Group = field(default_factory=Group)
    split: bool = False

    def positions(self, length: int) -> range:
        """Those that this rank holds of a sequence."""
        return self.group.share(length) if self.split else range(length)

    def start_collect(self, held: Tensor) -> Pending:
        """From what each rank holds to the whole."""
        if not self.split:
            return lambda: held
        by_rank = held.new_empty(self.group.size, *held.shape)
        by_rank[self.group.rank] = held
        wait = self.group.start_all_gather(by_rank.view(-1))

        def whole() -> Tensor:
            wait()
            return by_rank.transpose(0, 1).flatten(1, 2)

        return whole

    def start_sum(self, terms: Tensor) -> Pending:
        """From each rank's term of the whole to what this rank holds of their sum."""
        if self.split:
            terms = terms.unflatten(1, (self.group.size, -1)).transpose(0, 1).contiguous()
            wait = self.group.start_reduce_scatter(terms.view(-1))
        else:
            wait = self.group.start_all_reduce(terms)

        def held() -> Tensor:
            wait()
            return terms[self.group.rank].clone() if self.split else terms

        return held

    def to_whole(self, held: Tensor) -> Tensor:
        """For a layer that every rank runs on all positions, and so has the same gradients in."""
        return _Convert.apply(held, self._collect, self._keep_own) if self.split else held

    def from_whole(self, whole: Tensor) -> Tensor:
        return _Convert.apply(whole, self._keep_own, self._collect) if self.split else whole

    def _collect(self, held: Tensor) -> Tensor:
        return self.start_collect(held)()

    def _keep_own(self, whole: Tensor) -> Tensor:
        own = self.positions(whole.shape[1])
        return whole[:, own.start : own.stop].clone(memory_format=torch.contiguous_format)


class _Convert(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, there: Callable[[Tensor], Tensor], back: Callable[[Tensor], Tensor]
    ) -> Tensor:
        ctx.back = back
        return there(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return ctx.back(grad), None, None
