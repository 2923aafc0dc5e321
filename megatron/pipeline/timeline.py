"""Plays a schedule through in time, with F, B and W taking one unit each and messages none."""

import itertools
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple, Self

from megatron.pipeline.actions import Action
from megatron.pipeline.schedules import Schedule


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
        return cls(schedule, play(schedule, schedule.actions(micro_batches, training)))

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

    def idle_within(self, rank: int) -> int:
        """A rank's idle time between its first action and its last."""
        return self.slots[rank][-1].end - self.slots[rank][0].start - self.useful

    def held(self, rank: int) -> float:
        """The most micro-batches whose activations a rank holds, counting all its layers as one."""
        change = {"F": 1, "B": 0 if self.schedule.splits_backward else -1, "W": -1}
        changes = (change[slot.action.kind] for slot in self.slots[rank])
        return max(itertools.accumulate(changes)) / self.schedule.chunks


def play(schedule: Schedule, actions: list[list[Action]]) -> list[list[Slot]]:
    """Start each action as soon as its rank is free and its inputs exist."""
    duration = {"F": 1, "B": 1 if schedule.splits_backward else 2, "W": 1}
    slots: list[list[Slot]] = [[] for _ in actions]
    ends: dict[Action, int] = {}
    waiting: dict[Action, int] = {}
    runnable = deque(range(len(actions)))
    while runnable:
        rank = runnable.popleft()
        done = slots[rank]
        while len(done) < len(actions[rank]):
            action = actions[rank][len(done)]
            needed = _prerequisite(action, schedule.stages)
            if needed and needed not in ends:
                waiting[needed] = rank
                break
            start = max(done[-1].end if done else 0, ends[needed] if needed else 0)
            ends[action] = start + duration[action.kind]
            done.append(Slot(action, start, ends[action]))
            if action in waiting:
                runnable.append(waiting.pop(action))
    if waiting:
        raise Deadlock(f"ranks wait for actions that never run: {waiting}")
    return slots


def _prerequisite(action: Action, stages: int) -> Action | None:
    kind, stage, micro_batch = action
    if kind == "F":
        return Action("F", stage - 1, micro_batch) if stage else None
    if kind == "W":
        return Action("B", stage, micro_batch)
    if stage + 1 == stages:
        return Action("F", stage, micro_batch)
    return Action("B", stage + 1, micro_batch)
