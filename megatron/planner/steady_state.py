"""A schedule played with just enough micro-batches to reach its steady state."""

import functools

import numpy as np
from numpy.typing import NDArray

from megatron.pipeline.schedules import Schedule
from megatron.pipeline.timeline import Timeline


def to_steady_state(schedule: Schedule, micro_batches: int) -> int:
    """The fewest micro-batches to simulate: each further round repeats the one before."""
    uneven = micro_batches % schedule.ranks if schedule.name == "interleaved" else 0
    rounds = 1 if schedule.name in ("gpipe", "1f1b") else 2
    return min(micro_batches, rounds * schedule.ranks + uneven)


@functools.lru_cache(maxsize=256)
def order_of_passes(schedule: Schedule, micro_batches: int) -> NDArray[np.int64]:
    """[rank, action]: indexes into a flat [stage, pass] table, with F, B and W in that order."""
    orders = (schedule.order(rank, micro_batches) for rank in range(schedule.ranks))
    return np.array([[3 * stage + "FBW".index(kind) for kind, stage in each] for each in orders])


def bubble(schedule: Schedule, micro_batches: int, training: bool = True) -> float:
    """Idle time over useful time. More rounds of the steady state add only useful time."""
    played = to_steady_state(schedule, micro_batches)
    return _played_bubble(schedule, played, training) * played / micro_batches


def least_bubble(schedule: Schedule, micro_batches: int, training: bool = True) -> float:
    """A lower bound on `bubble` that needs no simulation: the time to fill and drain."""
    waits = 1 / 3 if training and schedule.splits_backward else 1
    return waits * (schedule.ranks - 1) / (schedule.chunks * micro_batches)


@functools.lru_cache(maxsize=256)
def _played_bubble(schedule: Schedule, micro_batches: int, training: bool) -> float:
    return Timeline.of(schedule, micro_batches, training).bubble
