"""A run in Weights & Biases, under Megatron-LM's keys, so that old and new runs overlay."""

import contextlib
import os
import secrets
import sys
from collections.abc import Iterator
from pathlib import Path

from megatron.data.files import JSON
from megatron.training.job import TrainingJob
from megatron.training.log_files import despite_disk_faults
from megatron.training.reports.records import Evaluation, Iteration, Report
from megatron.training.reports.throughput import logged_tflops
from megatron.training.reports.wandb_pipe import WandbPipe
from megatron.training.snapshot import run_flags

_RUN_ID = "wandb-run-id.txt"
_SECONDS_TO_FINISH, _SECONDS_IN_A_HURRY = 60, 10


@contextlib.contextmanager
def open_wandb_run(job: TrainingJob) -> Iterator[Report]:
    """A report to --wandb-project. A run that ends in an exception is marked as failed."""
    arguments = _init_arguments(job)
    pipe = WandbPipe()
    report = _WandbReport(job, pipe)
    try:
        pipe.send(arguments)
        yield report
        pipe.send({"exit_code": 0})
    except BaseException:
        report.hurry()  # The other ranks are waiting for this one.
        raise
    finally:
        pipe.close(report.seconds_to_finish)


class _WandbReport(Report):
    def __init__(self, job: TrainingJob, pipe: WandbPipe) -> None:
        self._job, self._config, self._pipe = job, job.config.logging, pipe
        self.seconds_to_finish = _SECONDS_TO_FINISH

    def iteration(self, record: Iteration) -> None:
        config = self._config
        if record.number % config.tensorboard_log_interval:
            return
        values = {
            self._job.recipe.loss_name: record.stats.loss,
            "samples vs steps": record.consumed_samples,
            "batch-size": record.batch_size,
            "grad-norm": record.stats.grad_norm,
            "num-zeros": record.stats.zeros,
            "params-norm": record.weight_norm,
            "iteration-time": record.seconds,
            "throughput": logged_tflops(self._job, record.tokens_per_second),
        }
        if not config.no_log_learning_rate_to_tensorboard:
            values["learning-rate"] = record.learning_rate
        if not config.no_log_loss_scale_to_tensorboard:
            values["loss-scale"] = record.loss_scale or 1.0
        if config.log_timers_to_tensorboard:
            values |= {f"{name}-time": seconds for name, seconds in record.timers.items()}
        known = {key: value for key, value in values.items() if value is not None}
        self._pipe.send({"step": record.number, "values": record.metrics | known})

    def evaluation(self, record: Evaluation) -> None:
        data = "validation" if record.split == "valid" else "test"
        data += "" if record.name == record.split else f"-{record.name}"
        loss_name = self._job.recipe.loss_name
        results = record.metrics | {loss_name: record.loss}
        values = {f"{name} {data}": value for name, value in results.items()}
        if self._config.log_validation_ppl_to_tensorboard and loss_name == "lm loss":
            values[f"{loss_name} {data} ppl"] = record.perplexity
        self._pipe.send({"step": record.iteration, "values": values})

    def hurry(self) -> None:
        self.seconds_to_finish = _SECONDS_IN_A_HURRY


def _init_arguments(job: TrainingJob) -> dict[str, JSON]:
    config = job.config.logging
    save = job.config.checkpoint.save if job.config.saves else None
    if folder := config.wandb_save_dir or (save and save / "wandb"):
        with despite_disk_faults(folder):
            folder.mkdir(parents=True, exist_ok=True)
    arguments = {
        "argv": sys.argv,
        "project": config.wandb_project,
        "name": config.wandb_exp_name or None,
        "entity": config.wandb_entity or None,
        "dir": folder and str(folder),
        "job_type": job.config.command,
        "config": run_flags(job.config) | {"world_size": job.topology.size},
    }
    if save and "WANDB_RUN_ID" not in os.environ:
        arguments |= {"id": _run_id(job, save / _RUN_ID), "resume": "allow"}
    return arguments


def _run_id(job: TrainingJob, path: Path) -> str:
    """The last job's, unless the run has gone back to a checkpoint, which wandb cannot follow."""
    goes_back = job.config.checkpoint.load_iteration == job.resume.counters.iteration
    if job.resume.repeats_itself and not (goes_back or job.resume.has_rolled_back):
        with contextlib.suppress(OSError, ValueError):
            if stored := path.read_text().strip():
                return stored
    fresh = secrets.token_hex(6)
    with despite_disk_faults(path):
        path.write_text(f"{fresh}\n")
    return fresh
