"""All that the ranks must agree on between steps, in one message."""

import collections
import enum
import os
import signal
import time
from typing import NamedTuple

import torch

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
    #: How long each rank has worked without waiting.
    busy_seconds: list[float]


class StopVote:
    """Asks all ranks whether to stop. One rank's reason stops them all."""

    def __init__(self, job: TrainingJob, world: World) -> None:
        self._run, self._started, self._world = job.config.run, job.launch.started, world
        self._end = job_end_time(os.environ) if job.config.saves and world.rank == 0 else None
        self._has_graphs = job.graph_obstacle is None
        self._steps: collections.deque[float] = collections.deque(maxlen=10)

    def note_step(self, seconds: float) -> None:
        self._steps.append(seconds)

    def __call__(self, busy: float, saver: Saver | None) -> StepStatus:
        is_saving, seconds_to_save = (saver.is_writing, saver.seconds) if saver else (False, 0)
        memory = peak_memory_bytes(self._world.device, self._has_graphs)
        own = self._own_reason(seconds_to_save), is_saving, memory, busy
        rows = self._world.control.stack(torch.tensor(own, dtype=torch.float64))
        stops, saving, peaks, busy_seconds = rows.T.tolist()
        stop = Stop(int(max(stops))) if any(stops) else None
        return StepStatus(stop, any(saving), int(max(peaks)), busy_seconds)

    def _own_reason(self, seconds_to_save: float) -> int:
        if heard := signals.heard():
            return Stop.SIGTERM if heard == signal.SIGTERM else Stop.SIGNAL
        if self._run.kill_switch_path and self._run.kill_switch_path.exists():
            return Stop.KILL_SWITCH
        if not self._steps:  # a job that stopped without a step would be requeued for ever
            return 0
        # Another step and a save may each take twice as long as they have so far.
        needed = 2 * (max(self._steps) + seconds_to_save) + _SECONDS_TO_SPARE
        if self._end and time.time() + needed > self._end:
            return Stop.TIME_LIMIT
        minutes = self._run.exit_duration_in_mins
        return Stop.EXIT_DURATION if minutes and time.time() > self._started + 60 * minutes else 0
