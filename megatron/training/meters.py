"""Time, memory and profiler traces of the loop."""

import contextlib
import resource
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from megatron.parallel.world import World


class Stopwatch:
    def __init__(self) -> None:
        self._parts: dict[str, float] = {}
        self._since = time.perf_counter()

    @contextlib.contextmanager
    def timing(self, part: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._parts[part] = time.perf_counter() - start

    def lap(self) -> tuple[float, dict[str, float]]:
        """The seconds since the last lap, and those of the parts timed in it."""
        since, parts = self._since, self._parts
        self._since, self._parts = time.perf_counter(), {}
        return self._since - since, parts


def peak_memory_bytes(world: World) -> int:
    """The most that any rank has held: tensors on a GPU, resident memory on a CPU."""
    if world.device.type == "cuda":
        own = torch.cuda.max_memory_allocated(world.device)
    else:
        unit = 1 if sys.platform == "darwin" else 1024
        own = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    return int(world.control.stack(torch.tensor(own)).max())


@contextlib.contextmanager
def traced(folder: Path | None, world: World) -> Iterator[None]:
    """Given a folder, writes a trace for Perfetto or chrome://tracing."""
    if folder is None:
        yield
        return
    with torch.profiler.profile(record_shapes=True, acc_events=True) as profiler:
        yield
    profiler.export_chrome_trace(str(folder / f"rank_{world.rank:05d}.json"))
