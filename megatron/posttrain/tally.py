"""Figures beside the loss, as means over all ranks."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from megatron.parallel.world import World


class Tally:
    def __init__(self) -> None:
        self.seen: dict[str, list[Tensor]] = defaultdict(list)

    def add(self, **figures: Tensor) -> None:
        for name, values in figures.items():
            self.seen[name].append(values.detach().float().flatten())


def take_means(tallies: Iterable[Tally], world: World) -> dict[str, float]:
    """Every rank calls it. Tensor-parallel ranks have seen the same, which changes no mean."""
    own = []
    for tally in tallies:
        seen = {name: torch.cat(parts) for name, parts in tally.seen.items()}
        own += [(name, each.double().sum().item(), len(each)) for name, each in seen.items()]
        tally.seen.clear()
    totals: dict[str, list[float]] = defaultdict(lambda: [0, 0])
    for name, total, count in (row for rows in world.control.exchange(own) for row in rows):
        totals[name][0] += total
        totals[name][1] += count
    return {name: total / max(1, count) for name, (total, count) in totals.items()}
