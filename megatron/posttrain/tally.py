"""Figures beside the loss, as means over all ranks."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from megatron.parallel.world import World

#: A metric's name, the total of its values, and their number.
Sum = tuple[str, float, int]


class Tally:
    """A GPU's metrics go to the host at once, and arrive before the step's one wait is over."""

    def __init__(self) -> None:
        self._seen: dict[str, list[Tensor]] = defaultdict(list)
        self._arrived: torch.cuda.Event | None = None

    def add(self, **metrics: Tensor) -> None:
        for name, values in metrics.items():
            self._seen[name].append(values.detach().float().flatten().to("cpu", non_blocking=True))
        if any(values.is_cuda for values in metrics.values()):
            self._arrived = torch.cuda.current_stream().record_event(self._arrived)

    def sums(self) -> list[Sum]:
        if self._arrived and not self._arrived.query():
            self._arrived.synchronize()
        seen = {name: torch.cat(parts) for name, parts in self._seen.items()}
        return [(name, each.double().sum().item(), len(each)) for name, each in seen.items()]

    def clear(self) -> None:
        self._seen.clear()


def take_means(tallies: Sequence[Tally], world: World) -> dict[str, float]:
    """Like `means`, and the tallies start again."""
    found = means(tallies, world)
    for tally in tallies:
        tally.clear()
    return found


def means(tallies: Sequence[Tally], world: World) -> dict[str, float]:
    """Every rank calls it. Tensor-parallel ranks have seen the same, which changes no mean."""
    own = [each for tally in tallies for each in tally.sums()]
    totals: dict[str, list[float]] = defaultdict(lambda: [0, 0])
    for name, total, count in (row for rows in world.control.exchange(own) for row in rows):
        totals[name][0] += total
        totals[name][1] += count
    return {name: total / max(1, count) for name, (total, count) in totals.items()}
