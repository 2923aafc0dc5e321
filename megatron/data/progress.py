"""Progress through a large input: a bar on a terminal, and a line now and then in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_SECONDS_BETWEEN_LINES = 30


@contextmanager
def byte_progress(activity: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with each number of bytes done."""
    if not sys.stderr.isatty():
        yield _LogLines(activity, total)
        return
    from rich import console, progress  # A tenth of a second that batch jobs need not spend.

    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=console.Console(stderr=True),
        transient=True,
    ) as bar:
        task = bar.add_task(activity, total=total or None)
        yield lambda count: bar.advance(task, count)


class _LogLines:
    def __init__(self, activity: str, total: int) -> None:
        self._activity, self._total, self._done = activity, total, 0
        self._started = self._printed = time.monotonic()

    def __call__(self, count: int) -> None:
        self._done += count
        if (now := time.monotonic()) - self._printed >= _SECONDS_BETWEEN_LINES:
            self._printed = now
            done, total = self._done / 1e6, self._total / 1e6
            rate = done / (now - self._started)
            print(
                f"{self._activity}: {done:,.0f} of {total:,.0f} MB, {rate:.1f} MB/s",
                file=sys.stderr,
            )
