"""One line of JSON an iteration."""

import json
import math

from megatron.training.log_files import LogFile
from megatron.training.reports.records import Iteration, Report


class MetricsFile(Report):
    """Appends each iteration to --metrics-file."""

    def __init__(self, file: LogFile) -> None:
        self._file = file

    def iteration(self, record: Iteration) -> None:
        row = {
            "iteration": record.number,
            "consumed_samples": record.consumed_samples,
            "loss": _finite(record.stats.loss),
            "grad_norm": _finite(record.stats.grad_norm),
            "learning_rate": record.learning_rate,
            "seconds": record.seconds,
            "tokens_per_second": record.tokens_per_second,
            "peak_memory_bytes": record.peak_memory_bytes,
        } | {name: _finite(value) for name, value in record.metrics.items()}
        self._file.append(json.dumps(row).encode() + b"\n")


def _finite(value: float) -> float | None:
    """JSON has no NaN."""
    return value if math.isfinite(value) else None
