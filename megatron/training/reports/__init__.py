"""What a run tells its user. Only the last rank reports, as in Megatron."""

import contextlib
import time
from collections.abc import Iterator

from megatron.config.fields import flag_name
from megatron.config.notices import log
from megatron.training.job import TrainingJob
from megatron.training.log_files import LogFile, despite_disk_faults
from megatron.training.reports.event_file import EventFile
from megatron.training.reports.log_lines import LogLines
from megatron.training.reports.metrics_file import MetricsFile
from megatron.training.reports.progress_bar import progress_bar
from megatron.training.reports.records import Evaluation, Iteration, Report
from megatron.training.reports.slow_ranks import SlowRanks
from megatron.training.reports.stale import (
    folder_for_restart,
    has_events_after,
    has_rows_after,
    noting_last_iteration,
    supersede_rows,
)
from megatron.training.reports.tensorboard import TensorBoardEvents
from megatron.training.reports.wandb_run import open_wandb_run

__all__ = ["Evaluation", "Iteration", "Report", "open_reports"]


@contextlib.contextmanager
def open_reports(job: TrainingJob) -> Iterator[list[Report]]:
    """Open the log lines, the progress bar, and each file that the flags ask for."""
    config, trains = job.config.logging, not job.config.run.eval_only
    start = job.resume.counters.iteration
    if config.log_path:
        lines = (f"{flag_name(name)} {value}\n" for name, value in sorted(job.config.flags()))
        path = config.log_path / time.strftime("args_%Y-%m-%dT%H-%M-%S.txt")
        with contextlib.closing(LogFile(path)) as file:
            file.append("".join(lines).encode(errors="backslashreplace"))
    if job.resume.repeats_itself and config.metrics_file:
        with despite_disk_faults(f"the superseded rows of {config.metrics_file}"):
            supersede_rows(config.metrics_file, start)
    elif trains and config.metrics_file and has_rows_after(config.metrics_file, start):
        log.warning(f"{config.metrics_file} has rows of another run, and this one's follow them.")
    with contextlib.ExitStack() as stack:
        # It is opened first so that it closes last, since that may take a while.
        remote = [stack.enter_context(open_wandb_run(job))] if config.wandb_project else []
        reports: list[Report] = [
            *remote,
            LogLines(job),
            SlowRanks(job),
            *stack.enter_context(progress_bar(job)),
        ]
        if config.metrics_file and trains:
            rows = MetricsFile(job, config.metrics_file)
            reports.append(stack.enter_context(contextlib.closing(rows)))
        if folder := config.tensorboard_dir:
            if job.resume.repeats_itself:
                with despite_disk_faults(folder):
                    folder = folder_for_restart(folder, start)
            elif trains and job.resume.checkpoint and start and has_events_after(folder, start):
                log.warning(f"{folder} has events of another run, and this one's mix with them.")
            if trains:
                reports.append(stack.enter_context(noting_last_iteration(folder, start)))
            events = stack.enter_context(contextlib.closing(EventFile(folder)))
            reports.append(TensorBoardEvents(job, events))
        yield reports
