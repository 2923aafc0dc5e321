"""A run's dealings with its --save folder."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from megatron.checkpoint.retention import SET_ASIDE, set_aside
from megatron.checkpoint.save import claimed, require_claim
from megatron.checkpoint.saver import Saver
from megatron.config.notices import log
from megatron.optim.rules import AVERAGE, WEIGHT
from megatron.parallel.world import World
from megatron.training.algorithm import Algorithm
from megatron.training.job import TrainingJob
from megatron.training.repeating import save_flags
from megatron.training.reports.milestones import Milestones
from megatron.training.rollbacks import record_rollbacks
from megatron.training.snapshot import Counters, Snapshot, run_flags

#: An empty file, which tells a batch script to requeue its job.
INTERRUPTED = "interrupted"


@contextlib.contextmanager
def holding_save_folder(job: TrainingJob, world: World) -> Iterator[None]:
    if not (job.config.saves and (folder := job.config.checkpoint.save)):
        yield
        return
    with claimed(folder, world.control):
        with world.together():
            if world.rank == 0:  # another job may have saved since `prepare` looked
                job.resume.check_can_save(folder)
                (folder / INTERRUPTED).unlink(missing_ok=True)
        with world.together():
            if world.is_last:
                save_flags(job, folder)
                record_rollbacks(folder, job.batch_schedule.rollbacks)
        yield


class Saves:
    """A run's checkpoints. It is made after loading, which shows that the resume point is good."""

    def __init__(self, algorithm: Algorithm, folder: Path, milestones: Milestones) -> None:
        job, world = algorithm.job, algorithm.world
        self._job, self._world, self._algorithm, self._folder = job, world, algorithm, folder
        self._trained = [each for each in algorithm.engines if each.spec.config.trains]
        self._latest, self._milestones = job.resume.counters.iteration, milestones
        if superseded := job.resume.superseded:
            self.require_folder()
            with world.together():
                set_aside(superseded if world.rank == 0 else ())
            names = ", ".join(path.name for path in superseded)
            log.warning(f"Moved to {folder / SET_ASIDE}: {names}")
        config = job.config.checkpoint
        shards = (each for engine in self._trained for each in engine.saved_shards())
        wanted = [
            each for each in shards if each[0] in (WEIGHT, AVERAGE) or not config.no_save_optim
        ]
        self.saver = Saver(config, job.tokenizer, world, wanted)

    def save(self, counters: Counters, *, is_last: bool, is_healthy: bool) -> None:
        """Starts a save. A run that overflows may be lost, so then no older one is removed."""
        self.finish()
        if counters.iteration == self._latest:
            return
        self._latest = counters.iteration
        self._world.heartbeat.enter(f"saving iteration {self._latest}")
        self._milestones.saving(self._latest)
        self._algorithm.finish_param_sync()
        overlap = self.saver.can_overlap and not is_last
        run = self._snapshot(counters).to_json()
        buffers = [each for engine in self._trained for each in engine.saved_buffers()]
        self.saver.start(self._latest, run, buffers, overlap=overlap, prune=is_healthy)
        if not overlap:
            self.finish()

    def finish(self) -> None:
        self._world.heartbeat.enter(f"saving iteration {self._latest}")
        self.collect()

    def collect(self) -> None:
        """Say how the last save went, if that is yet to be said. It waits for the save."""
        if (failures := self.saver.finish()) is not None:
            for failure in failures:
                log.warning(f"An attempt to save failed: {failure}")
            self._milestones.saved(self._latest)

    def require_folder(self) -> None:
        """Stops all ranks if another job has taken the folder over. Call it before any change."""
        with self._world.together():
            if self._world.rank == 0:
                require_claim(self._folder)

    def ask_for_another_job(self) -> None:
        self.require_folder()
        with self._world.together():
            if self._world.rank == 0:
                (self._folder / INTERRUPTED).touch()

    def _snapshot(self, counters: Counters) -> Snapshot:
        job, config = self._job, self._job.config
        return Snapshot(
            run_flags(config),
            config.model.architecture(),
            job.tokenizer.description(),
            counters,
            job.batch_schedule.until(counters.iteration),
            job.corpus.history(job.batch_schedule.consumed(counters.iteration)),
            job.learning_rate,
            self._trained[0].optimizer.loss_scale if config.precision.has_dynamic_scale else None,
            job.identity.to_json(),
            job.resume.loaded,
            job.own_layers,
            job.resume.beside,
            job.resume.model_type,
        )
