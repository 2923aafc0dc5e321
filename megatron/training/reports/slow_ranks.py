"""Names a rank that works much longer than the others of its stage, which then wait for it."""

import numpy as np

from megatron.config.notices import log
from megatron.config.plural import name_ranks
from megatron.training.job import TrainingJob
from megatron.training.reports.records import Iteration, Report

_SLOW_FACTOR, _SLOW_SECONDS = 1.25, 0.1


class SlowRanks(Report):
    """Compares the ranks' busy times at each log line."""

    def __init__(self, job: TrainingJob) -> None:
        self._stages, self._interval = job.topology.pp, job.config.logging.log_interval
        self._total, self._iterations = np.zeros(job.topology.size), 0

    def iteration(self, record: Iteration) -> None:
        if not np.isnan(record.busy_seconds).any():
            self._total += record.busy_seconds
            self._iterations += 1
        if record.number % self._interval or not self._iterations:
            return
        busy = (self._total / self._iterations).reshape(self._stages, -1)
        self._total[:], self._iterations = 0, 0
        usual = np.quantile(busy, 0.5, axis=1, method="lower", keepdims=True)
        slow = np.flatnonzero(busy > np.maximum(_SLOW_FACTOR * usual, usual + _SLOW_SECONDS))
        if len(slow):
            stage, place = np.unravel_index(np.argmax(busy - usual), busy.shape)
            log.warning(
                f"Slow: {name_ranks(slow.tolist())}, busy for up to {busy[stage, place]:.2f} s an "
                f"iteration where {usual[stage, 0]:.2f} s is usual."
            )
