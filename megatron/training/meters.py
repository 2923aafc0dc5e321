"""Time, memory and profiler traces of the loop."""

import contextlib
import itertools
import resource
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from megatron.config.errors import UserError
from megatron.config.notices import log
from megatron.data.outputs import publish_file
from megatron.parallel.heartbeat import Heartbeat
from megatron.training.log_files import tell_failure

#: The iteration of this job that --profile traces: the first two compile kernels and fill caches.
_TRACED_ITERATION = 3
#: Iterations between those in which a GPU's waits for other ranks are timed.
_STALL_INTERVAL = 20


class Lap(NamedTuple):
    """The time of one iteration, and of its named parts."""

    seconds: float
    #: The seconds in which this rank did not wait for another. NaN if that was not timed.
    busy_seconds: float
    parts: dict[str, float]


class Stopwatch:
    """Times the parts of each iteration, and names them to the heartbeat and the profiler."""

    def __init__(self, heartbeat: Heartbeat) -> None:
        self._heartbeat = heartbeat
        self._parts: dict[str, float] = {}
        self._since = time.perf_counter()

    @contextlib.contextmanager
    def timing(self, part: str, iteration: int) -> Iterator[None]:
        self._heartbeat.enter(f"{part} of iteration {iteration}")
        # The ranks tell each other in the next step, which is a round one.
        self._heartbeat.times_stalls = (iteration + 1) % _STALL_INTERVAL == 0
        start = time.perf_counter()
        with torch.profiler.record_function(part):
            yield
        self._parts[part] = time.perf_counter() - start

    def lap(self) -> Lap:
        now = time.perf_counter()
        seconds, parts = now - self._since, self._parts
        self._since, self._parts = now, {}
        busy = seconds - self._heartbeat.take_seconds_waited()
        return Lap(seconds, 0 if busy < 0 else busy, parts)


def peak_memory_bytes(device: torch.device, has_graphs: bool = False) -> int:
    """The most that this rank has held: tensors on a GPU, resident memory on a CPU."""
    if has_graphs and device.type == "cuda":  # torch counts what a graph holds as free.
        return torch.cuda.max_memory_reserved(device)
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


class Tracer:
    """Given a folder, writes a trace of one iteration for Perfetto or chrome://tracing."""

    def __init__(self, folder: Path | None, iterations: range, rank: int) -> None:
        self._folder, self._rank = folder, rank
        self._chosen = iterations[:_TRACED_ITERATION][-1:]

    @contextlib.contextmanager
    def watching(self, iteration: int) -> Iterator[None]:
        if self._folder is None or iteration not in self._chosen:
            yield
            return
        with torch.profiler.profile(record_shapes=True, acc_events=True) as profiler:
            yield
        folder, self._folder = self._folder, None
        endings = (f".{number}.json" if number > 1 else ".json" for number in itertools.count(1))
        paths = (folder / f"rank_{self._rank:05d}{ending}" for ending in endings)
        try:
            path = next(path for path in paths if not path.exists())
            with publish_file(path, overwrite=False) as draft:
                profiler.export_chrome_trace(str(draft))
        except (OSError, RuntimeError, UserError) as error:
            tell_failure(f"a trace to {folder}", error)
        else:
            log.info(f"Wrote each rank's trace of iteration {iteration} to {folder}.")

    def finish(self) -> None:
        if self._folder is not None:
            log.warning("--profile wrote nothing: this run stopped before its third iteration.")
