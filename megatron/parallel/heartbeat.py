"""A rank's signs of life: what it is doing, and how long it waits for the others."""

import math
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

import torch

from megatron.parallel.ledger import Ledger

T = TypeVar("T")

#: A step that generates text may wait for far more messages than this.
_MOST_STALLS = 1 << 16


class Heartbeat:
    """A rank's phase and progress, which the training thread writes and the watchdog reads."""

    def __init__(self) -> None:
        self.phase = "starting"
        #: Phases entered. All ranks pass through the same, so the one with the fewest is behind.
        self.phases = 0
        self.beats = 0
        self.is_waiting = False
        self.ledger = Ledger()
        #: Under NCCL the GPU stalls in the host's place. Timing that is slow, so few steps do.
        self.waits_on_gpu, self.times_stalls = False, False
        self._waited = 0.0
        self._stalls: deque[tuple[torch.cuda.Event, torch.cuda.Event]] = deque(maxlen=_MOST_STALLS)

    def enter(self, phase: str) -> None:
        self.phase, self.phases = phase, self.phases + 1
        self.beat()

    def beat(self) -> None:
        self.beats += 1

    def follow(self, other: "Heartbeat", outcome: Future[Any]) -> None:
        """Wait for another thread, whose signs of life meanwhile count as this one's."""
        beats = other.beats
        while not wait([outcome], timeout=0.1).done:
            self.beats += other.beats - beats
            beats, self.is_waiting = other.beats, other.is_waiting
        self.is_waiting = False

    def wait_for(self, call: Callable[[], T]) -> T:
        """Make a call that waits for another rank."""
        start, self.is_waiting = time.perf_counter(), True
        outcome = call()
        self.is_waiting = False
        self._waited += time.perf_counter() - start
        return outcome

    def time_stall(self, call: Callable[[], object]) -> None:
        """Make a call that has the GPU wait, as NCCL's do, while the host runs on."""
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        call()
        end.record()
        self._stalls.append((start, end))

    def take_seconds_waited(self) -> float:
        """The time spent waiting since the last call, or NaN if a GPU's stalls were not timed."""
        stalled = sum(start.elapsed_time(end) for start, end in self._stalls if end.query())
        is_known = self.times_stalls or not self.waits_on_gpu
        seconds, self._waited, self.times_stalls = self._waited + stalled / 1000, 0.0, False
        self._stalls.clear()
        return seconds if is_known else math.nan
