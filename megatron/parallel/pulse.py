"""A rank's signs of life: what it is doing, and how long it waits for the others."""

import contextlib
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, wait
from typing import Any

import torch

#: Generation and evaluation never take them, so they must not pile up.
_MOST_STALLS = 1 << 16


class Pulse:
    """The training thread writes it, and the watchdog reads it."""

    def __init__(self) -> None:
        self.phase = "starting"
        #: All ranks pass through the same phases, so the one with the fewest is behind.
        self.phases = 0
        self.beats = 0
        self.is_waiting = False
        self._waited = 0.0
        self._stalls: deque[tuple[torch.cuda.Event, torch.cuda.Event]] = deque(maxlen=_MOST_STALLS)

    def enter(self, phase: str) -> None:
        self.phase, self.phases = phase, self.phases + 1
        self.beat()

    def beat(self) -> None:
        self.beats += 1

    def follow(self, other: "Pulse", outcome: Future[Any]) -> None:
        """Wait for another thread, whose signs of life meanwhile count as this one's."""
        beats = other.beats
        while not wait([outcome], timeout=0.1).done:
            self.beats += other.beats - beats
            beats, self.is_waiting = other.beats, other.is_waiting
        self.is_waiting = False

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """The block waits for another rank."""
        start, self.is_waiting = time.perf_counter(), True
        yield
        self.is_waiting = False
        self._waited += time.perf_counter() - start

    @contextlib.contextmanager
    def stream_waiting(self) -> Iterator[None]:
        """The block has the GPU wait, as NCCL does, and the host runs on."""
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        yield
        end.record()
        self._stalls.append((start, end))

    def take_seconds_waited(self) -> float:
        """Since the last call. It never waits for the GPU."""
        stalled = sum(start.elapsed_time(end) for start, end in self._stalls if end.query())
        seconds, self._waited = self._waited + stalled / 1000, 0.0
        self._stalls.clear()
        return seconds
