"""Times the collectives of a layout's groups, all at once, as training loads the links."""

import socket
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from megatron.parallel.group import Group, Wait
from megatron.parallel.world import World

_REPEATS = 10

#: Each collective, with the number of times that it takes the buffer round a ring of the ranks.
_COLLECTIVES: dict[str, tuple[Callable[[Group, Tensor], Wait], int]] = {
    "all-reduce": (Group.start_all_reduce, 2),
    "reduce-scatter": (Group.start_reduce_scatter, 1),
    "all-gather": (Group.start_all_gather, 1),
}


class Bandwidth(NamedTuple):
    """Bytes a second over each link of a ring, which nccl-tests calls bus bandwidth."""

    group: str
    ranks: int
    collective: str
    median: float
    slowest: float
    slowest_rank: str


def measure(world: World, size_in_bytes: int) -> Iterator[Bandwidth]:
    """Time each group's collectives. Every rank must call it, and all get the same figures."""
    groups = {"TP": world.tp_group, "CP": world.cp_group, "PP": world.pp_group}
    # Gradients and ZeRO's weights travel over both axes at once.
    groups["DP" if world.topology.cp == 1 else "DPxCP"] = world.group("dp", "cp")
    if all(group.size < world.topology.size for group in groups.values()):
        groups["all"] = world.everyone
    me = f"{world.rank} on {socket.gethostname()}"
    for label, group in groups.items():
        if group.size == 1:
            continue
        share = size_in_bytes // 4 // group.size
        buffer = torch.zeros(share * group.size, dtype=torch.float32, device=world.device)
        collectives = dict(_COLLECTIVES)
        if label == "CP":
            collectives["all-to-all"] = partial(_start_all_to_all, torch.empty_like(buffer)), 1
        for name, (start, rounds) in collectives.items():
            sent = rounds * buffer.nbytes * (group.size - 1) / group.size
            rates = world.control.exchange((sent / _seconds(start, group, buffer, world), me))
            median = statistics.median(rate for rate, _ in rates)
            yield Bandwidth(label, group.size, name, median, *min(rates))


def _start_all_to_all(out: Tensor, group: Group, rows: Tensor) -> Wait:
    return group.start_all_to_all(out, rows)


def _seconds(
    start: Callable[[Group, Tensor], Wait], group: Group, buffer: Tensor, world: World
) -> float:
    def repeat(times: int) -> None:
        for _ in range(times):
            start(group, buffer)()
        if buffer.is_cuda:
            torch.cuda.synchronize()

    repeat(1)  # the first call connects
    world.control.exchange(None)
    began = time.perf_counter()
    repeat(_REPEATS)
    return (time.perf_counter() - began) / _REPEATS
