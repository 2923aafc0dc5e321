"""All that the ranks must agree on between steps. It travels with the step's gradient norm."""

import collections
import contextlib
import enum
import math
import os
import signal
import time
from collections.abc import Iterator
from typing import NamedTuple

from megatron.checkpoint.saver import Saver
from megatron.config.slurm import job_end_time
from megatron.launch import signals
from megatron.parallel.world import World
from megatron.training.job import TrainingJob
from megatron.training.meters import peak_memory_bytes

#: A job needs this long to exit and be requeued.
_SECONDS_TO_SPARE = 20


class Stop(enum.IntEnum):
    """Why to stop early. If ranks differ, the highest counts."""

    EXIT_INTERVAL = 1
    EXIT_DURATION = 2
    KILL_SWITCH = 3
    TIME_LIMIT = 4
    SIGNAL = 5
    SIGTERM = 6

    @property
    def is_urgent(self) -> bool:
        """Whether it cuts validation short, and asks for another job to go on with the run."""
        return self >= Stop.TIME_LIMIT


class StepStatus(NamedTuple):
    """What the ranks have told each other after a step."""

    stop: Stop | None
    anyone_is_saving: bool
    peak_memory_bytes: int
    #: How long each rank has worked without waiting: in the step before, if there are several.
    busy_seconds: list[float]


#: A ballot has a count of the ranks that are saving, and one for each `Stop` at its value. Then
#: come each rank's peak memory and each rank's busy time, since a reduction can only add.
_SAVING, _FIRST_RANK = 0, len(Stop) + 1


class StopVote:
    """Asks all ranks whether to stop. One rank's reason stops them all."""

    def __init__(self, job: TrainingJob, world: World) -> None:
        self._run, self._started, self._world = job.config.run, job.launch.started, world
        self._end = job_end_time(os.environ) if job.config.saves and world.rank == 0 else None
        #: One rank of each node looks, which spares a shared file system.
        self._kill_switch = None if job.launch.local_rank else self._run.kill_switch_path
        self._has_graphs = job.graph_obstacle is None
        self._steps: collections.deque[float] = collections.deque(maxlen=10)
        self._busy = math.nan
        self._counted: list[float] = []

    @contextlib.contextmanager
    def during_step(self, saver: Saver | None) -> Iterator[None]:
        """Has the step's own reduction carry the ballots, so that the next call sends nothing."""
        size, piggyback, start = self._world.topology.size, self._world.piggyback, time.time()
        if size == 1:
            yield
            return

        def ballot() -> dict[int, float]:
            # A GPU may have most of this step still to do, so there must be time for three in all.
            step = max([time.time() - start, *self._steps])
            reason, place = self._own_reason(saver, 1.5 * step), _FIRST_RANK + self._world.rank
            own = {_SAVING: _is_writing(saver), place: self._peak(), place + size: self._busy}
            return own | ({reason: 1} if reason else {})

        with piggyback.carrying(_FIRST_RANK + 2 * size, ballot):
            yield
        self._counted = piggyback.sums

    def note_step(self, seconds: float) -> None:
        self._steps.append(seconds)

    def __call__(self, busy: float | None, saver: Saver | None) -> StepStatus:
        """The outcome of the step that has just ended. Outside steps, it takes a message."""
        sums, self._counted = self._counted, []
        self._busy = self._busy if busy is None else busy
        size = self._world.topology.size
        if sums:
            stop = max((each for each in Stop if sums[each]), default=None)
            peaks, busy_seconds = sums[_FIRST_RANK:-size], sums[-size:]
            return StepStatus(stop, bool(sums[_SAVING]), int(max(peaks)), busy_seconds)
        reason = self._own_reason(saver, max(self._steps, default=None))
        own = [reason, _is_writing(saver), self._peak()]
        reason, is_saving, peak = self._world.control.combine(own, lambda a, b: [*map(max, a, b)])
        busy_seconds = [self._busy] if size == 1 else [math.nan] * size
        return StepStatus(Stop(reason) if reason else None, bool(is_saving), peak, busy_seconds)

    def _peak(self) -> int:
        return peak_memory_bytes(self._world.device, self._has_graphs)

    def _own_reason(self, saver: Saver | None, step_seconds: float | None) -> int:
        if heard := signals.heard():
            return Stop.SIGTERM if heard == signal.SIGTERM else Stop.SIGNAL
        if self._kill_switch and self._kill_switch.exists():
            return Stop.KILL_SWITCH
        if step_seconds is None:  # a job that stopped without a step would be requeued for ever
            return 0
        # Another step and a save may each take twice as long as they have so far.
        needed = 2 * (step_seconds + (saver.seconds if saver else 0)) + _SECONDS_TO_SPARE
        if self._end and time.time() + needed > self._end:
            return Stop.TIME_LIMIT
        minutes = self._run.exit_duration_in_mins
        return Stop.EXIT_DURATION if minutes and time.time() > self._started + 60 * minutes else 0


def _is_writing(saver: Saver | None) -> bool:
    return saver is not None and saver.is_writing
