"""Plays a schedule through in time, with F, B and W taking one unit each and messages none."""

import itertools
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from megatron.pipeline.actions import Action
from megatron.pipeline.schedules import Pattern, Schedule, Work, numbered


class Slot(NamedTuple):
    """An action and the time in which it runs."""

    action: Action
    start: int
    end: int


class Deadlock(AssertionError):
    """Ranks would wait for each other for ever."""


@dataclass(frozen=True)
class Timeline:
    """A simulated step: each rank's slots, in order."""

    schedule: Schedule
    slots: list[list[Slot]]

    @classmethod
    def of(cls, schedule: Schedule, micro_batches: int, training: bool = True) -> Self:
        orders = schedule.orders(micro_batches, training)
        ends = play(schedule, orders)

        def slot(action: Action) -> Slot:
            work = action.kind, action.stage
            end = ends[work][action.micro_batch]
            return Slot(action, end - _duration(schedule, work), end)

        return cls(schedule, [list(map(slot, numbered(order))) for order in orders])

    @property
    def length(self) -> int:
        return max(slots[-1].end for slots in self.slots)

    @property
    def useful(self) -> int:
        """The time that a rank works, which is the same for all."""
        return sum(slot.end - slot.start for slot in self.slots[0])

    @property
    def bubble(self) -> float:
        """Idle time over useful time, in a step."""
        return (self.length - self.useful) / self.useful

    def held(self, rank: int) -> float:
        """The most micro-batches whose activations a rank holds, counting all its layers as one."""
        change = {"F": 1, "B": 0 if self.schedule.splits_backward else -1, "W": -1}
        changes = (change[slot.action.kind] for slot in self.slots[rank])
        return max(itertools.accumulate(changes)) / self.schedule.chunks


def play(schedule: Schedule, orders: Sequence[Pattern]) -> dict[Work, list[int]]:
    """When each pass of each stage ends, by micro-batch.

    A pass starts as soon as its rank is free and its input exists. Only numbers are kept, since
    every rank of a large pipeline plays hundreds of thousands of passes.
    """
    ends: defaultdict[Work, list[int]] = defaultdict(list)
    turns, clocks = [0] * len(orders), [0] * len(orders)
    waiting: dict[Work, list[int]] = {}
    needs = {work: prerequisite(work, schedule.stages) for order in orders for work in set(order)}
    durations = {work: _duration(schedule, work) for work in needs}
    runnable = deque(range(len(orders)))
    while runnable:
        rank = runnable.popleft()
        order, turn, clock = orders[rank], turns[rank], clocks[rank]
        while turn < len(order):
            work = order[turn]
            if needed := needs[work]:
                if len(ends[needed]) <= (micro_batch := len(ends[work])):
                    waiting.setdefault(needed, []).append(rank)
                    break
                clock = max(clock, ends[needed][micro_batch])
            turn, clock = turn + 1, clock + durations[work]
            ends[work].append(clock)
            runnable += waiting.pop(work, ())
        turns[rank], clocks[rank] = turn, clock
    if waiting:
        raise Deadlock(f"ranks wait for passes that never run: {waiting}")
    return ends


def prerequisite(work: Work, stages: int) -> Work | None:
    """The pass whose result this one takes, for the same micro-batch."""
    kind, stage = work
    if kind == "F":
        return ("F", stage - 1) if stage else None
    if kind == "W":
        return "B", stage
    return ("F", stage) if stage + 1 == stages else ("B", stage + 1)


def _duration(schedule: Schedule, work: Work) -> int:
    return 2 if work[0] == "B" and not schedule.splits_backward else 1
