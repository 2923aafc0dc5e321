"""Which learning-rate schedule a run follows: that of its flags, or that of its checkpoint."""

from megatron.config.errors import UserError
from megatron.config.training import TrainConfig
from megatron.optim.learning_rate import LearningRateSchedule
from megatron.training.batch_schedule import BatchSchedule
from megatron.training.resume import ResumePoint


def choose_learning_rate(
    config: TrainConfig, resume: ResumePoint, batch_schedule: BatchSchedule
) -> tuple[LearningRateSchedule, list[str]]:
    """The schedule to follow, and what to tell the user if the flags and the checkpoint differ."""
    old, start = resume.learning_rate, resume.counters.schedule_start
    if old and _was_made_from_these_flags(config, resume):
        return old, []

    def samples_in(iterations: int) -> int:
        known = min(start + iterations, batch_schedule.last_iteration)
        if not batch_schedule.knows(known):
            return iterations * config.batch.full_size
        beyond = (start + iterations - known) * config.batch.full_size
        return batch_schedule.trained(known) - batch_schedule.trained(start) + beyond

    new = LearningRateSchedule.of(config.learning_rate, config.batch, samples_in)
    if old is None or old == new:
        return new, []
    if config.learning_rate.override_lr_scheduler:
        return new, [f"The learning rate was {old}. It is now {new}."]
    if config.learning_rate.use_checkpoint_lr_scheduler:
        return old, [f"The learning rate stays {old}. The flags ask for {new}."]
    raise UserError(
        f"the checkpoint's learning rate is {old}, but the flags make it {new}. Add "
        "--override-lr-scheduler to follow the flags, or --use-checkpoint-lr-scheduler."
    )


def _was_made_from_these_flags(config: TrainConfig, resume: ResumePoint) -> bool:
    """Whether the saved schedule came from the same flags. If so it stays, in any release."""
    if resume.checkpoint is None:  # Megatron counts any iteration as a batch of today's size.
        return resume.learning_rate == LearningRateSchedule.of(config.learning_rate, config.batch)
    deciding = dict(config.learning_rate.flags()) | dict(config.batch.flags())
    was_kept = resume.checkpoint.manifest.run["flags"]["use_checkpoint_lr_scheduler"]
    return not (was_kept or resume.changes.keys() & deciding.keys())
