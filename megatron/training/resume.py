"""Where a run starts: afresh, from a trained model, or from a checkpoint that it continues.

A requeued job runs the same command again. So whatever --load says, a run whose --save already
holds its own progress goes on from there, and one that finds another run's there is refused.
"""

import contextlib
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from megatron.checkpoint.choice import Choice, choose_checkpoint
from megatron.checkpoint.folder import check_can_save
from megatron.checkpoint.foreign import latest_foreign
from megatron.checkpoint.load import Checkpoint
from megatron.checkpoint.manifest import Damaged
from megatron.checkpoint.save import was_ever_claimed
from megatron.config.batch import DefaultSize
from megatron.config.changes import changed_flags, now_in_force
from megatron.config.errors import UserError
from megatron.config.model import ModelConfig
from megatron.config.plural import counted
from megatron.config.run import CheckpointConfig
from megatron.config.training import TrainConfig
from megatron.data.files import JSON
from megatron.data.tokenizer import Tokenizer
from megatron.engine.spec import EngineSpec
from megatron.optim.learning_rate import LearningRateSchedule
from megatron.optim.loss_scale import LossScale
from megatron.pretrained.foreign.model import ForeignCheckpoint
from megatron.pretrained.inheritance import open_pretrained
from megatron.pretrained.reader import Pretrained
from megatron.training.batch_schedule import BatchSchedule
from megatron.training.identity import Identity
from megatron.training.snapshot import Counters, Snapshot, stored_flags
from megatron.training.takeover import Takeover


@dataclass(frozen=True)
class ResumePoint:
    """The weights, counters and data position that a run starts with. By default, a new run."""

    checkpoint: Checkpoint | None = None
    loads_moments: bool = False
    counters: Counters = field(default_factory=Counters)
    batch_schedule: BatchSchedule = field(default_factory=BatchSchedule)
    data: JSON = None
    #: The schedule that `counters` stand in, if the run continues one.
    learning_rate: LearningRateSchedule | None = None
    loss_scale: LossScale | None = None
    notices: tuple[str, ...] = ()
    #: Later checkpoints in --save, which are damaged or which the run has gone back behind.
    superseded: tuple[Path, ...] = ()
    #: Whether an earlier start of this same run may have logged the iterations that come next.
    repeats_itself: bool = False
    #: Where the weights come from, if there is no checkpoint.
    pretrained: Pretrained | None = None
    #: The identity of the run which this one continues or evaluates.
    past_identity: Identity | None = None
    #: How this run's identity differs from that, by setting or input.
    changes: dict[str, str] = field(default_factory=dict)
    #: The fingerprint of the checkpoint that the command's --load gave, if that is not --save.
    loaded: str | None = None
    #: In place of `checkpoint`, one of Megatron's or DeepSpeed's.
    foreign: Takeover | None = None
    #: The iteration of their latest checkpoint in --save, which those of this run come after.
    beside: int | None = None

    def loading(self, spec: EngineSpec) -> EngineSpec:
        """The spec of an engine that starts from here."""
        updates = self.counters.updates if self.loads_moments else None
        foreign = self.foreign and self.foreign.model(self.loads_moments)
        source = self.checkpoint or foreign or self.pretrained
        return dataclasses.replace(spec, source=source, updates=updates, loss_scale=self.loss_scale)

    @property
    def path(self) -> Path | None:
        """The checkpoint that --load gave."""
        source = self.checkpoint or self.foreign
        return source.path if source else None

    @property
    def data_history(self) -> JSON:
        return self.foreign.data_history if self.foreign and self.counters.iteration else self.data

    def check_can_save(self, folder: Path) -> None:
        check_can_save(folder, self.path, self.counters.iteration, self.superseded)


def find_resume_point(
    config: TrainConfig,
    tokenizer: Tokenizer,
    is_restart: bool = False,
    damage: Sequence[Damaged] = (),
    identity: Identity | None = None,
) -> ResumePoint:
    """Finds where the run starts. The caller may have its `identity` already."""
    resume = _find(
        config, tokenizer, is_restart, damage, identity or Identity.of(config, tokenizer)
    )
    theirs = latest_foreign(save) if config.saves and (save := config.checkpoint.save) else None
    return dataclasses.replace(resume, beside=theirs.iteration) if theirs else resume


def _find(
    config: TrainConfig,
    tokenizer: Tokenizer,
    is_restart: bool,
    damage: Sequence[Damaged],
    identity: Identity,
) -> ResumePoint:
    wishes = config.checkpoint
    only_resumes = wishes.loads_own_saves and not (wishes.finetune or wishes.no_load_optim)
    if is_restart or (wishes.load and not only_resumes):
        wishes = _own_progress(config, identity) or wishes
    if wishes.load is None:
        return dataclasses.replace(_new_run(config), repeats_itself=is_restart)
    choice = choose_checkpoint(wishes, damage)
    if choice.checkpoint:
        resume = _from(choice.checkpoint, wishes, config, tokenizer, identity)
    elif choice.foreign:
        source = ForeignCheckpoint(choice.foreign, config.model)
        resume = _from_foreign(Takeover(source, config, tokenizer), wishes)
    elif not wishes.pretrained_checkpoint and (wishes.finetune or config.run.eval_only):
        raise UserError(f"--load {wishes.load} holds no weights to start from. Correct it.")
    else:
        resume = _new_run(config)
    has_run = resume.path is not None or was_ever_claimed(wishes.load)
    loaded = None
    if choice.checkpoint and wishes is not config.checkpoint:
        loaded = choice.checkpoint.manifest.run.get("loaded")
    elif config.saves and not wishes.loads_own_saves:
        loaded = resume.foreign.source.fingerprint if resume.foreign else _fingerprint(choice)
    return dataclasses.replace(
        resume,
        loaded=loaded,
        notices=(*choice.notices, *resume.notices),
        superseded=choice.superseded if config.saves and not wishes.finetune else (),
        repeats_itself=config.saves and (is_restart or (wishes.loads_own_saves and has_run)),
    )


def with_resumed_batch_size(config: TrainConfig, data_size: int, is_restart: bool) -> TrainConfig:
    """The config with a resumed run's batch size, unless a flag or ds_config.json states one."""
    batch, wishes = config.batch, config.checkpoint
    is_stated = config.deepspeed.deepspeed and config.deepspeed.deepspeed_config
    if is_stated or config.run.eval_only or not isinstance(batch.global_batch_size, DefaultSize):
        return config
    resumed = _own_checkpoint(config) if wishes.load or is_restart else None
    choice = Choice(resumed)
    if resumed is None and wishes.load and not wishes.finetune:
        choice = choose_checkpoint(wishes)
    if choice.checkpoint:
        path, flags = choice.checkpoint.path, choice.checkpoint.manifest.run["flags"]
    elif choice.foreign and (theirs := ForeignCheckpoint(choice.foreign, config.model)).iteration:
        path, flags = theirs.path, theirs.args
    else:
        return config
    if not (size := flags.get("global_batch_size")):
        return config
    if size % (batch.micro_batch_size * data_size):
        raise UserError(
            f"the run in {path} has batches of {size}, which is no multiple of "
            f"--micro-batch-size {batch.micro_batch_size} x "
            f"{counted(data_size, 'data-parallel rank')}. Change one of those, or set another "
            "--global-batch-size."
        )
    return dataclasses.replace(config, batch=dataclasses.replace(batch, global_batch_size=size))


def _new_run(config: TrainConfig) -> ResumePoint:
    if (name := config.checkpoint.pretrained_checkpoint) is None:
        untrained = ("There is no --load, so this evaluates random weights.",)
        return ResumePoint(notices=untrained if config.run.eval_only else ())
    source = open_pretrained(name, config.tokenizer)
    return ResumePoint(pretrained=source, notices=tuple(source.notices_for(config.model)))


def _own_progress(config: TrainConfig, identity: Identity) -> CheckpointConfig | None:
    """How to resume from --save, whatever --load says, if this same run has saved there."""
    if (latest := _own_checkpoint(config)) is None:
        return None
    wishes, run = config.checkpoint, latest.manifest.run
    if not (changes := identity.changes_since(Identity.stored_in(run, config))):
        may_lack_moments = wishes.no_save_optim or wishes.no_load_optim
        return _resuming(wishes, may_lack_moments and run["flags"]["no_save_optim"])
    if wishes.loads_own_saves:
        return None
    raise UserError(
        f"--save {wishes.save} already holds iteration {run['counters']['iteration']} of a run "
        f"that differs from this one: {', '.join(changes.values())}. To continue it with that "
        f"change, use --load {wishes.save} without --finetune. Or save elsewhere."
    )


def _own_checkpoint(config: TrainConfig) -> Checkpoint | None:
    """The latest in --save, if a command that started as this one does has saved it."""
    latest = None
    with contextlib.suppress(UserError):  # what is wrong with --save is said under that name
        if config.saves:
            latest = choose_checkpoint(_resuming(config.checkpoint)).checkpoint
    return latest if latest and _started_alike(latest.manifest.run, config.checkpoint) else None


def _resuming(wishes: CheckpointConfig, no_load_optim: bool = False) -> CheckpointConfig:
    return dataclasses.replace(
        wishes, load=wishes.save, load_iteration=None, finetune=False, no_load_optim=no_load_optim
    )


def _started_alike(run: JSON, wishes: CheckpointConfig) -> bool:
    """Whether the command that saved `run` loaded the same checkpoint, in the same way."""
    flags, ways = run["flags"], ("finetune", "no_load_optim", "load_iteration")
    if any(flags.get(name, "an import") != getattr(wishes, name) for name in ways):
        return False
    load = flags["load"] and Path(flags["load"]).resolve()
    was_own = load in (None, Path(flags["save"]).resolve())
    if wishes.load is None or wishes.loads_own_saves:
        return was_own
    if load == wishes.load.resolve():  # It may have gained checkpoints since, or be gone.
        return True
    with contextlib.suppress(UserError):  # what is wrong with --load is said under that name
        return (named := _fingerprint(choose_checkpoint(wishes))) is not None and named == run.get(
            "loaded"
        )
    return False


def _fingerprint(choice: Choice) -> str | None:
    if choice.foreign:
        return ForeignCheckpoint(choice.foreign).fingerprint
    return choice.checkpoint.fingerprint if choice.checkpoint else None


def _from(
    checkpoint: Checkpoint,
    wishes: CheckpointConfig,
    config: TrainConfig,
    tokenizer: Tokenizer,
    identity: Identity,
) -> ResumePoint:
    path = checkpoint.path
    past = Snapshot.from_json(checkpoint.manifest.run)
    _require_same_model(config, tokenizer, past, checkpoint)
    model_changes = now_in_force(changed_flags(past.flags, stored_flags(config.model)))
    if wishes.finetune or past.counters.iteration == 0:
        notices = f"Starting at iteration 0 with the weights of {path}.", *model_changes
        return ResumePoint(checkpoint, notices=notices)
    before = Identity.stored_in(checkpoint.manifest.run, config)
    changes = identity.changes_since(before)
    resume = ResumePoint(checkpoint, False, past.counters, past.batch_schedule, past.data)
    resume = dataclasses.replace(resume, past_identity=before, changes=changes)
    if config.run.eval_only:
        return dataclasses.replace(resume, notices=(f"Evaluating {path}.", *model_changes))

    if (command := before.command) != config.command:
        raise UserError(
            f"`megatron {command}` saved {path}, so `megatron {config.command}` cannot resume it. "
            "To start from its weights, name it in --pretrained-checkpoint."
        )
    # The learning rate has a notice of its own.
    notices = f"Resuming from {path}.", *now_in_force(changes, dict(config.learning_rate.flags()))
    resume = dataclasses.replace(resume, learning_rate=past.learning_rate, notices=notices)
    if wishes.no_load_optim:
        return _with_fresh_optimizer(resume, config)
    if past.flags["no_save_optim"] or past.flags["optimizer"] != config.optimizer.optimizer:
        raise UserError(
            f"{path} holds no state for --optimizer {config.optimizer.optimizer}. "
            "Add --no-load-optim to go on with a fresh one."
        )
    scale = past.loss_scale if config.precision.has_dynamic_scale else None
    return dataclasses.replace(resume, loads_moments=True, loss_scale=scale)


def _from_foreign(foreign: Takeover, wishes: CheckpointConfig) -> ResumePoint:
    source, config, path = foreign.source, foreign.config, foreign.path
    if config.command != TrainConfig.command:
        raise UserError(
            f"{source.format.title} saved {path}, so `megatron {config.command}` cannot resume it. "
            "To start from its weights, name it in --pretrained-checkpoint."
        )
    _require_same_architecture(config.model, source.format.model, path)
    if wishes.finetune or source.iteration == 0:
        notices = f"Starting at iteration 0 with the weights of {path}.", *foreign.model_changes()
        return ResumePoint(foreign=foreign, notices=notices)
    with source.reading():
        past = foreign.counters(), foreign.batch_schedule()
        resume = ResumePoint(None, False, *past, foreign=foreign)
        if config.run.eval_only:
            notices = f"Evaluating {path}.", *foreign.model_changes()
            return dataclasses.replace(resume, notices=notices)
        notices = f"Resuming from {path}, which {source.format.title} saved.", *foreign.notices()
        resume = dataclasses.replace(resume, learning_rate=foreign.learning_rate(), notices=notices)
        if wishes.no_load_optim:
            return _with_fresh_optimizer(resume, config)
        resume.counters.updates, scale, lacks = foreign.optimizer()
    return dataclasses.replace(
        resume, loads_moments=True, loss_scale=scale, notices=notices + lacks
    )


def _with_fresh_optimizer(resume: ResumePoint, config: TrainConfig) -> ResumePoint:
    # Megatron counts the schedule as part of the optimizer; DeepSpeed does not.
    keeps_schedule = config.deepspeed.deepspeed
    restarted = "moments" if keeps_schedule else "moments and the learning rate"
    counters = dataclasses.replace(resume.counters, updates=0)
    if not keeps_schedule:
        counters.applied_samples, counters.schedule_start = 0, counters.iteration
    return dataclasses.replace(
        resume,
        counters=counters,
        learning_rate=resume.learning_rate if keeps_schedule else None,
        notices=(*resume.notices, f"The {restarted} start again, as --no-load-optim asks."),
    )


def _require_same_architecture(model: ModelConfig, trained: ModelConfig, path: Path) -> None:
    for name, now in model.architecture().items():
        if (before := trained.architecture()[name]) != now:
            raise UserError(
                f"{name} is {now}, but {path} was trained with {before}. "
                "Use the checkpoint's model flags."
            )


def _require_same_model(
    config: TrainConfig, tokenizer: Tokenizer, past: Snapshot, checkpoint: Checkpoint
) -> None:
    _require_same_architecture(config.model, ModelConfig.from_stored(past.flags), checkpoint.path)
    # A folder whose tokenizer.model was once read alone is now read with its other files.
    was_converted = (past.tokenizer["kind"], tokenizer.kind) == ("sentencepiece", "huggingface")
    is_same = past.tokenizer["fingerprint"] == tokenizer.fingerprint
    if not (is_same or (was_converted and tokenizer.agrees_with(past.tokenizer))):
        raise UserError(
            f"{checkpoint.path} was trained with another tokenizer. Its own is in "
            f"{checkpoint.path / 'tokenizer'}: use that."
        )
