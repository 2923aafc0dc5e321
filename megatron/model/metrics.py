"""Metrics and auxiliary losses, which any layer can add, with the same values on every layout.

Layers declare them by name when they are built, so every rank knows the same list. Each is a sum
and a count in one small table on the device. That table travels with the gradient norm, and so
costs neither a message nor a wait of its own. A tally is a row of counts in the same table.

An auxiliary loss joins autograd at its layer's output. Backward passes through that output on
whichever stage the layer lies, and there starts a second branch from the loss.
"""

import copy
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from megatron.config.errors import UserError
from megatron.kernels.function import Function
from megatron.model.batch import MicroBatch
from megatron.parallel.group import Group
from megatron.parallel.residual import ResidualStream

#: The metrics file has these already.
_TAKEN = """iteration consumed_samples consumed_tokens loss grad_norm learning_rate seconds
    tokens_per_second peak_memory_bytes""".split()  # noqa: SIM905

#: Makes one metric of a step's tallies, such as those of all layers' experts.
Summary = Callable[[list[list[float]]], float]


class MetricTable:
    """The sums and counts of one model's metrics."""

    def __init__(self) -> None:
        """It only collects what layers declare. `on` gives a table that records."""
        self.rows: dict[str, int] = {}
        self.has_losses = self.is_recording = False
        #: The auxiliary losses of the layer that is running, if backward will follow.
        self.losses: list[Tensor] | None = None
        #: The gradient of a summed auxiliary loss: the loss scale over the batch's tokens.
        self.grad_scale = torch.zeros((), device="meta")
        self.callbacks: list[tuple[str, Callable[[float], object]]] = []
        self.tally_callbacks: list[tuple[str, Callable[[Tensor], object]]] = []
        self._is_open, self._bins = True, 0
        self._tallies: dict[str, slice] = {}
        self._summaries: dict[str, tuple[Summary, list[str]]] = {}
        #: The bins of all tallies, and then each metric's sum and count.
        self._local = self._summed = torch.zeros(0, dtype=torch.float64, device="meta")
        #: The metrics over all ranks: in the last reduction, and since `take_means`.
        self._latest = self._reduced = list[float]()

    def on(self, device: torch.device) -> Self:
        """An empty table for all that has been declared."""
        table = copy.copy(self)
        table.has_losses, table._is_open = False, False
        table.callbacks, table.tally_callbacks = [], []
        table.grad_scale = torch.zeros((), device=device)
        table._local = self._local.new_zeros(self._bins + 2 * len(self.rows), device=device)
        table._latest = table._reduced = [0.0] * 2 * len(self.rows)
        return table

    def declare(self, name: str) -> None:
        if not re.fullmatch(r"[\w./-]{1,64}", name) or name in _TAKEN:
            raise UserError(
                f"a metric cannot be named {name!r}. Use up to 64 letters, digits and _./-, and "
                f"none of {', '.join(_TAKEN)}."
            )
        if not (self._is_open or name in self.rows):
            raise UserError(f"the metric {name} is new. Declare it on the meta device too.")
        self.rows.setdefault(name, len(self.rows))

    def declare_tally(self, name: str, bins: int, summaries: Mapping[str, Summary]) -> None:
        if self._is_open and name not in self._tallies:
            self._tallies[name] = slice(self._bins, self._bins + bins)
            self._bins += bins
            for metric, summary in summaries.items():
                self.declare(metric)
                self._summaries.setdefault(metric, (summary, []))[1].append(name)

    def record(self, name: str, total: Tensor | float, count: Tensor | float) -> None:
        place = self._bins + 2 * self.rows[name]
        self._local[place].add_(total)
        self._local[place + 1].add_(count)

    def count(self, tally: str, counts: Tensor) -> None:
        self._local[self._tallies[tally]].add_(counts)

    def discard(self) -> None:
        if len(self._local):
            self._local.zero_()

    def reduce(self, group: Group, terms: Tensor | None = None) -> list[float]:
        """Sums the table over the ranks, in one message with `terms`, whose sums it returns."""
        terms = self._local.new_empty(0) if terms is None else terms
        message = torch.cat([terms, self._local]) if len(self._local) else terms
        self.discard()
        sums = group.all_reduce(message).tolist()
        self._summed, first_row = message[len(terms) :], len(terms) + self._bins
        bins, self._latest = sums[len(terms) : first_row], sums[first_row:]
        for metric, (summary, names) in self._summaries.items():
            if tallies := list(filter(any, (bins[self._tallies[name]] for name in names))):
                row = 2 * self.rows[metric]
                self._latest[row : row + 2] = summary(tallies), 1
        self._reduced = [a + b for a, b in zip(self._reduced, self._latest, strict=True)]
        return sums[: len(terms)]

    def means(self) -> dict[str, float]:
        """The means of what has been reduced since `take_means`."""
        return self._means(self._reduced)

    def take_means(self) -> dict[str, float]:
        means, self._reduced = self.means(), [0.0] * len(self._reduced)
        return means

    def after_update(self) -> None:
        means = self._means(self._latest)
        for name, callback in self.callbacks:
            if name in means:
                callback(means[name])
        for name, of_counts in self.tally_callbacks:
            of_counts(self._summed[self._tallies[name]])

    def attach_losses(self, output: Tensor) -> Tensor:
        """The layer's output, whose backward pass now reaches its auxiliary losses too."""
        losses, self.losses = self.losses, None
        return (
            _WithLoss.apply(output, torch.stack(losses).sum(), self.grad_scale)
            if losses
            else output
        )

    def _means(self, sums: list[float]) -> dict[str, float]:
        pairs = zip(self.rows, sums[::2], sums[1::2], strict=True)
        return {name: total / count for name, total, count in pairs if count}


@dataclass(frozen=True)
class Metric:
    """A mean over the global batch, which the log, TensorBoard and the metrics file show."""

    name: str
    table: MetricTable
    residual: ResidualStream
    #: Whether each TP rank has a term of each value, as after a column-parallel linear.
    partial: bool = False

    def __call__(self, values: Tensor, batch: MicroBatch | None = None) -> None:
        """Records values. Given the `batch`, they are one a token, and masked as the loss is."""
        if self.table.is_recording:
            values = values.detach()
            self._record(*(self._masked(values, batch) if batch else (values, values.numel())))

    def _masked(self, values: Tensor, batch: MicroBatch) -> tuple[Tensor, Tensor]:
        mask = batch.loss_mask
        if not self.partial:
            mask = self.residual.from_whole(mask[..., None])[..., 0]
        if values.shape != mask.shape:
            raise UserError(
                f"{self.name} needs one value a token, of the shape {tuple(mask.shape)}, but got "
                f"{tuple(values.shape)}. Give it those, and it takes their mean."
                + " Values from a column-parallel linear need partial=True."
                * self.residual.split
            )
        return torch.where(mask > 0, values.float(), 0), mask.sum()

    def _record(self, values: Tensor, count: Tensor | int) -> None:
        """What several TP ranks have alike is counted by the first."""
        counts = (self.residual.split and not self.partial) or self.residual.group.rank == 0
        if counts or self.partial:
            self.table.record(self.name, values.sum(dtype=torch.float64), count if counts else 0)


@dataclass(frozen=True)
class AuxiliaryLoss(Metric):
    """A metric whose mean over the global batch's tokens, times `weight`, is also minimised."""

    weight: float = 1

    def __call__(self, values: Tensor, batch: MicroBatch) -> None:  # type: ignore[override]
        masked, count = self._masked(values, batch)
        if self.table.is_recording:
            self._record(masked.detach(), count)
        if self.table.losses is None:
            return
        if not torch.is_grad_enabled():
            raise UserError(
                f"the loss {self.name} would have no gradient. Add it outside torch.no_grad and "
                "reentrant checkpointing."
            )
        self.table.losses.append(self.weight * masked.sum())


@dataclass(frozen=True)
class Tally:
    """Counts of tokens, which are summed exactly over the global batch."""

    name: str
    table: MetricTable
    residual: ResidualStream

    def __call__(self, counts: Tensor) -> None:
        """Adds [sample, bin] counts of the tokens that this rank holds."""
        if self.table.is_recording and (self.residual.split or self.residual.group.rank == 0):
            self.table.count(self.name, counts.sum(0, dtype=torch.float64))


class _WithLoss(Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, loss: Tensor, grad_scale: Tensor) -> Tensor:
        ctx.grad_scale = grad_scale
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad, ctx.grad_scale, None
