"""Notices a loss spike or a row of non-finite steps, and takes the run's folder back before it.

The verdict follows from the step's loss and norm, which every rank has already, and from counters
that checkpoints store. So it needs no message, and neither a layout nor a resume changes it.
"""

import math
import statistics
import threading
import time
from typing import NamedTuple

from megatron.checkpoint.folder import own_checkpoints
from megatron.checkpoint.retention import SET_ASIDE, set_aside
from megatron.config.errors import UserError
from megatron.config.notices import log
from megatron.config.plural import counted
from megatron.config.run import CheckpointConfig
from megatron.launch.rendezvous import PREPARATION
from megatron.parallel.background import in_background
from megatron.parallel.heartbeat import Heartbeat
from megatron.training.job import TrainingJob
from megatron.training.reports.records import Iteration
from megatron.training.rollbacks import Rollback, record_rollbacks
from megatron.training.snapshot import Counters

#: The standard deviation of a normal distribution over its median absolute deviation.
_MAD_TO_SIGMA = 1.4826


class Spike(NamedTuple):
    """The iterations that went wrong, and how."""

    first: int
    last: int
    cause: str


class SpikeWatch:
    """Judges each iteration under --max-rollbacks. All that it remembers is in the counters."""

    def __init__(self, job: TrainingJob, counters: Counters) -> None:
        self._wishes, self._precision = job.config.checkpoint, job.config.precision
        self._counters, resume, wishes = counters, job.resume, job.config.checkpoint
        # Other data or settings have other losses, and must not reach back to earlier iterations.
        is_new = bool(resume.changes) or not resume.loads_moments or counters.watched_since is None
        if is_new or not wishes.max_rollbacks:
            counters.recent_losses, counters.non_finite_in_a_row = [], 0
        if not wishes.max_rollbacks:
            counters.watched_since = None
        elif is_new or resume.path == wishes.load or counters.iteration == wishes.load_iteration:
            counters.watched_since = counters.iteration

    def __call__(self, record: Iteration) -> Spike | None:
        wishes, counters = self._wishes, self._counters
        number, loss = record.number, record.stats.loss
        if not wishes.max_rollbacks:
            return None
        row = counters.non_finite_in_a_row + 1 if self._is_non_finite(record) else 0
        counters.non_finite_in_a_row = row
        if row >= wishes.spike_non_finite_iters:
            first = number - row + 1
            which = f"iterations {first} to {number} were" if row > 1 else f"iteration {number} was"
            return Spike(first, number, f"{which} not finite")
        if not math.isfinite(loss):
            return None
        recent = counters.recent_losses[-wishes.spike_window :]
        if len(recent) == wishes.spike_window and loss > (limit := loss_limit(recent, wishes)):
            cause = f"the loss of iteration {number} was {loss:.4g}, above the limit of {limit:.4g}"
            return Spike(number, number, cause)
        counters.recent_losses = [*recent, loss][-wishes.spike_window :]
        return None

    def _is_non_finite(self, record: Iteration) -> bool:
        """An overflow is fp16's ordinary way to find its scale, as long as that can still fall."""
        precision, scale = self._precision, record.loss_scale or 0
        is_ordinary = precision.has_dynamic_scale and scale > precision.min_loss_scale
        return not math.isfinite(record.stats.loss) or (record.stats.overflowed and not is_ordinary)


def loss_limit(recent: list[float], wishes: CheckpointConfig) -> float:
    """The highest loss that is no spike. The first steps of a slow rise hardly move a median."""
    usual = statistics.median(recent)
    sigma = _MAD_TO_SIGMA * statistics.median(abs(loss - usual) for loss in recent)
    # Near zero, as a reward model's loss may be, one hard pair is many times the usual.
    least_rise = wishes.spike_min_rise * max(usual, 1)
    return usual + max(wishes.spike_sigmas * sigma, least_rise)


def roll_back(job: TrainingJob, spike: Spike, watched_since: int) -> None:
    """Leaves --save so that any start from it goes on before the spike. One rank calls it."""
    wishes, schedule = job.config.checkpoint, job.batch_schedule
    assert wishes.save and wishes.max_rollbacks
    held, made = own_checkpoints(wishes.save), len(schedule.rollbacks)
    usable = [number for number in held if watched_since <= number < spike.first]
    if not usable:
        raise UserError(
            f"{spike.cause}, and {wishes.save} holds no checkpoint to go back to. Start again with "
            f"a lower --save-interval, or with --skip-train-iteration-range {spike.first}-"
            f"{spike.last}. To train through spikes, drop --max-rollbacks."
        )
    first = max(spike.first - wishes.spike_margin, usable[0] + 1)
    target = max(number for number in usable if number < first)
    if made >= wishes.max_rollbacks:
        raise UserError(
            f"{spike.cause}, and the run has made {counted(made, 'rollback')} already. Raise "
            "--max-rollbacks, or drop it to train through spikes. If they keep coming, go back "
            f"with --load {wishes.save} --load-iteration {target}, and lower --lr with "
            "--override-lr-scheduler."
        )
    skipped = schedule.samples(first).start, schedule.samples(spike.last + wishes.spike_margin).stop
    rollback = Rollback(spike.cause, target, *skipped)
    # The record comes last. A job that is killed before it leaves a run that meets the spike again.
    later = [path for number, path in held.items() if number > target]
    set_aside(reversed(later))
    record_rollbacks(wishes.save, [*schedule.rollbacks, rollback])
    log.warning(f"Rollback {made + 1} of {wishes.max_rollbacks}: {rollback}.")
    if later:
        log.warning(f"Moved to {wishes.save / SET_ASIDE}: {', '.join(p.name for p in later)}")


def after_rollback(old: TrainingJob, heartbeat: Heartbeat) -> TrainingJob:
    """The job that goes on. Its longer stream may need indexes, which get as long as at a start."""
    ready, deadline = threading.Event(), time.monotonic() + PREPARATION.total_seconds()

    def reassure_watchdog() -> None:
        while not ready.wait(0.1) and time.monotonic() < deadline:
            heartbeat.beat()

    job = old.restarted(())
    in_background(reassure_watchdog, "indexes")
    try:
        job.open_data()
    finally:
        ready.set()
    return job
