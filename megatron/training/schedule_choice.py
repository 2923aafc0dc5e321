"""Which learning-rate schedule a run follows: that of its flags, or that of its checkpoint."""

from collections.abc import Callable

from megatron.config.batch import BatchConfig
from megatron.config.errors import UserError
from megatron.config.flags.building import field_names
from megatron.config.optimizer import LearningRateConfig
from megatron.config.training import TrainConfig
from megatron.optim.learning_rate import LearningRateSchedule, Ruler
from megatron.training.batch_schedule import BatchSchedule
from megatron.training.resume import ResumePoint

#: A change to one of these starts the decay of --lr-anneal-style again, from where the rate is.
_ANNEALING = {"lr_anneal_style", "min_lr", "decoupled_min_lr", *field_names(BatchConfig)}


class RunRuler(Ruler):
    """Measures the flags' lengths along a run's real batches, from iteration `start` on."""

    def __init__(self, batch: BatchConfig, schedule: BatchSchedule, start: int) -> None:
        super().__init__(batch)
        self._schedule, self._start = schedule, start
        self.pace = schedule.spans[-1].pace if schedule.spans else 1

    def iterations(self, count: int) -> float:
        schedule, start = self._schedule, self._start
        known = min(start + count, schedule.last_iteration)
        # As in Megatron, steps do not shorten a length.
        if self.batch.steps or not schedule.knows(known):
            return super().iterations(count)
        beyond = super().iterations(start + count - known)
        return schedule.paced(known) - schedule.paced(start) + beyond

    def samples(self, count: int) -> float:
        return self._measure(count, self._schedule.trained, 1)

    def tokens(self, count: int) -> float:
        return self._measure(count, self._schedule.trained_tokens, self.batch.seq_length)

    def run(self) -> float:
        batch, stages = self.batch, self._schedule.stages
        if batch.train_samples is not None or len(stages) < 2:
            return self.samples(batch.run_samples)
        tokens = batch.train_tokens or 0
        return self.tokens(tokens - tokens % stages[0].seq_length)

    def _measure(self, amount: int, total: Callable[[int], int], per_sample: int) -> float:
        """`total` counts the amount's unit up to an iteration. A sample now has `per_sample`."""
        schedule, start, measured = self._schedule, self._start, 0.0
        for end in (span.iterations for span in schedule.stages[1:] if span.iterations > start):
            held, worth = total(end) - total(start), schedule.paced(end) - schedule.paced(start)
            if amount <= held:
                return measured + amount * worth / held
            amount, measured, start = amount - held, measured + worth, end
        return measured + amount / per_sample * self.pace


def choose_learning_rate(
    config: TrainConfig, resume: ResumePoint, batch_schedule: BatchSchedule
) -> tuple[LearningRateSchedule, list[str]]:
    """The schedule to follow, and what to tell the user if the flags and the checkpoint differ."""
    old = resume.learning_rate
    if config.learning_rate.lr_anneal_style:
        return _anneal(config.learning_rate, resume, batch_schedule)
    ruler = RunRuler(config.batch, batch_schedule, resume.counters.schedule_start)
    if old and _was_made_from_these_flags(config, resume, batch_schedule):
        return old, []
    new = LearningRateSchedule.of(config.learning_rate, config.batch, ruler)
    if old is None:
        return new, []
    if old.is_close_to(new):
        return old, []
    if config.learning_rate.override_lr_scheduler:
        return new, [f"The learning rate was {old}. It is now {new}."]
    if config.learning_rate.use_checkpoint_lr_scheduler:
        return old, [f"The learning rate stays {old}. The flags ask for {new}."]
    raise UserError(
        f"the checkpoint's learning rate is {old}, but the flags make it {new}. Add "
        "--override-lr-scheduler to follow the flags, or --use-checkpoint-lr-scheduler."
    )


def _anneal(
    config: LearningRateConfig, resume: ResumePoint, batch_schedule: BatchSchedule
) -> tuple[LearningRateSchedule, list[str]]:
    """A decay from the checkpoint's rate to the run's end, unless one is under way."""
    old, done, last = resume.learning_rate, resume.counters.iteration, batch_schedule.last_iteration
    if old is None:
        raise UserError(
            "--lr-anneal-style decays from a checkpoint's learning rate, and this run takes none "
            "over. Give --load a checkpoint, without --finetune and --no-load-optim."
        )
    start = resume.counters.applied_samples
    if done == last or (resume.checkpoint and not resume.changes.keys() & _ANNEALING):
        return old, []
    end = start + batch_schedule.paced(last) - batch_schedule.paced(done)
    new = old.annealed(config, start, end)
    return new, [
        f"The learning rate anneals from {new.peak:g} after iteration {done:,} to {new.lowest:g} "
        f"after iteration {last:,}."
    ]


def _was_made_from_these_flags(
    config: TrainConfig, resume: ResumePoint, batch_schedule: BatchSchedule
) -> bool:
    """Whether the saved schedule came from the same flags. If so it stays, in any release."""
    if resume.checkpoint is None:  # Megatron counts any iteration as a batch of today's size.
        if len(batch_schedule.stages) > 1:
            return False
        return resume.learning_rate == LearningRateSchedule.of(config.learning_rate, config.batch)
    deciding = dict(config.learning_rate.flags()) | dict(config.batch.flags())
    was_kept = resume.checkpoint.manifest.run["flags"]["use_checkpoint_lr_scheduler"]
    return not (was_kept or resume.changes.keys() & deciding.keys())
