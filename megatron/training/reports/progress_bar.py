"""Loss, speed and time left, below the log lines."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator

from megatron.config.mpi import feigns_terminal
from megatron.training.job import TrainingJob
from megatron.training.reports.records import Iteration, Report


class _Bar(Report):
    def __init__(self, update: Callable[..., None]) -> None:
        self._update = update

    def iteration(self, record: Iteration) -> None:
        text = f"loss {record.stats.loss:.3f}  {record.tokens_per_second:,.0f} tokens/s"
        self._update(completed=record.number, description=text)


@contextlib.contextmanager
def progress_bar(job: TrainingJob) -> Iterator[list[Report]]:
    """No report unless the output is a terminal."""
    if job.config.run.eval_only or not sys.stdout.isatty() or feigns_terminal(os.environ):
        yield []
        return
    from rich import console, progress  # A tenth of a second that batch jobs need not spend.

    with progress.Progress(
        progress.MofNCompleteColumn(),
        progress.BarColumn(),
        progress.TextColumn("{task.description}"),
        progress.TimeRemainingColumn(),
        console=console.Console(soft_wrap=True),
        refresh_per_second=2,
        speed_estimate_period=3600,
        transient=True,
    ) as bar:
        start, end = job.resume.counters.iteration, job.batch_schedule.last_iteration
        task = bar.add_task("starting", total=end, completed=start)
        yield [_Bar(lambda **fields: bar.update(task, **fields))]
