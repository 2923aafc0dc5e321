"""One line of JSON an iteration, which also holds the evaluations that follow that iteration.

Readers take each line for an iteration, so an evaluation has no line of its own. A row waits for
its validation, and is written before the iteration is saved. The final evaluation ends after a
save, so the run's last row waits in the --save folder, where the next job finds it after a kill.
"""

import contextlib
import json
import math
from collections.abc import Mapping
from pathlib import Path

from megatron.data.files import JSON
from megatron.training.job import TrainingJob
from megatron.training.log_files import LogFile, despite_disk_faults
from megatron.training.reports.records import Evaluation, Iteration, Report

_WAITING = "last-metrics-row.json"
_LONGEST_ROW = 1 << 20


class MetricsFile(Report):
    """Appends each iteration to --metrics-file."""

    def __init__(self, job: TrainingJob, path: Path) -> None:
        self._job, self._path, self._file = job, path, LogFile(path)
        folder = job.config.checkpoint.save
        self._waiting = folder / _WAITING if folder else None
        self._row: dict[str, JSON] = {}
        #: Evaluations of an iteration whose row an earlier job has written.
        self._late: dict[str, JSON] = {}
        if self._waiting and job.resume.repeats_itself:
            with contextlib.suppress(OSError, ValueError):
                row = json.loads(self._waiting.read_bytes())
                self._row = row if row["iteration"] == job.resume.counters.iteration else {}

    def iteration(self, record: Iteration) -> None:
        self._write()
        self._row = _finite(
            {
                "iteration": record.number,
                "consumed_samples": record.consumed_samples,
                "consumed_tokens": self._job.batch_schedule.consumed_tokens(record.number),
                "loss": record.stats.loss,
                "grad_norm": record.stats.grad_norm,
                "learning_rate": record.learning_rate,
                "seconds": record.seconds,
                "tokens_per_second": record.tokens_per_second,
                "peak_memory_bytes": record.peak_memory_bytes,
            }
            | record.metrics
        )

    def evaluation(self, record: Evaluation) -> None:
        group = record.split if record.name == record.split else f"{record.split}/{record.name}"
        results = _finite({"loss": record.loss} | record.metrics)
        (self._row or self._late).update({f"{group}/{k}": v for k, v in results.items()})

    def validated(self) -> None:
        is_last = self._row.get("iteration") == self._job.batch_schedule.last_iteration
        if not (is_last and (self._job.corpus.valid or self._job.corpus.test)):
            self._write()
        elif self._waiting:
            with despite_disk_faults(self._waiting):
                self._waiting.write_text(json.dumps(self._row))

    def close(self) -> None:
        self._write()
        self._file.close()

    def _write(self) -> None:
        row, late, self._row, self._late = self._row, self._late, {}, {}
        if late and self._job.resume.repeats_itself and self._path.is_file():
            with despite_disk_faults(self._path):
                _add_to_last_row(self._path, self._job.resume.counters.iteration, late)
        if not row:
            return
        self._file.append(json.dumps(row).encode() + b"\n")
        if self._waiting and self._may_have_waited(row["iteration"]):
            with contextlib.suppress(OSError):
                self._waiting.unlink()

    def _may_have_waited(self, iteration: int) -> bool:
        job = self._job
        return iteration in (job.resume.counters.iteration, job.batch_schedule.last_iteration)


def _add_to_last_row(path: Path, iteration: int, results: Mapping[str, JSON]) -> None:
    """Completes the row of an iteration whose evaluation was left to this job."""
    with path.open("r+b") as file, contextlib.suppress(ValueError, KeyError, TypeError):
        start = file.seek(max(0, path.stat().st_size - _LONGEST_ROW))
        tail = file.read()
        offset = tail.rfind(b"\n", 0, -1) + 1
        row = json.loads(tail[offset:])
        if row["iteration"] == iteration and results.keys() - row.keys():
            file.seek(start + offset)
            file.write(json.dumps(row | dict(results)).encode() + b"\n")
            file.truncate()


def _finite(values: Mapping[str, float]) -> dict[str, JSON]:
    """JSON has no NaN."""
    return {name: value if math.isfinite(value) else None for name, value in values.items()}
