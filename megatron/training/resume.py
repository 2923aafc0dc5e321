"""What a run takes from the checkpoint that it starts with: ours, Megatron's or DeepSpeed's."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path

from megatron.checkpoint.folder import check_can_save
from megatron.checkpoint.load import Checkpoint
from megatron.config.changes import (
    changes_to,
    kept_model_flags,
    now_in_force,
    require_original_length,
    require_positions,
)
from megatron.config.errors import UserError
from megatron.config.model import ModelConfig
from megatron.config.run import CheckpointConfig
from megatron.config.training import TrainConfig
from megatron.data.files import JSON
from megatron.data.tokenizer import Tokenizer
from megatron.engine.spec import EngineSpec
from megatron.optim.learning_rate import LearningRateSchedule
from megatron.optim.loss_scale import LossScale
from megatron.pretrained.reader import Pretrained
from megatron.training.batch_schedule import BatchSchedule
from megatron.training.identity import Identity
from megatron.training.snapshot import Counters, Snapshot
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
    #: Whether the run has made a rollback since the checkpoint was saved.
    has_rolled_back: bool = False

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
    def model_type(self) -> str | None:
        """The Hugging Face family that the weights descend from."""
        if self.checkpoint:
            return self.checkpoint.manifest.run.get("model_type")
        return self.pretrained.model_type if self.pretrained else None

    @property
    def data_history(self) -> JSON:
        return self.foreign.data_history if self.foreign and self.counters.iteration else self.data

    def check_can_save(self, folder: Path) -> None:
        check_can_save(folder, self.path, self.counters.iteration, self.superseded)


def from_checkpoint(
    checkpoint: Checkpoint,
    wishes: CheckpointConfig,
    config: TrainConfig,
    tokenizer: Tokenizer,
    identity: Identity,
) -> ResumePoint:
    path = checkpoint.path
    past = Snapshot.from_json(checkpoint.manifest.run)
    _require_same_model(config, tokenizer, past, checkpoint)
    trained = ModelConfig.from_stored(past.flags)
    model_changes = changes_to(trained, config.model)
    if wishes.finetune or past.counters.iteration == 0:
        notices = f"Starting at iteration 0 with the weights of {path}.", *model_changes
        return ResumePoint(checkpoint, notices=notices)
    before = Identity.stored_in(checkpoint.manifest.run, config)
    kept = kept_model_flags(trained, config.model)
    changes = {k: words for k, words in identity.changes_since(before).items() if k not in kept}
    past.counters.owes_validation &= wishes.loads_own_saves  # A branch does not redo it.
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
    stored = None if past.flags["no_save_optim"] else past.flags["optimizer"]
    wishes.require_optimizer(path, stored, config.optimizer.optimizer)
    scale = past.loss_scale if config.precision.has_dynamic_scale else None
    return dataclasses.replace(resume, loads_moments=True, loss_scale=scale)


def from_foreign(foreign: Takeover, wishes: CheckpointConfig) -> ResumePoint:
    source, config, path = foreign.source, foreign.config, foreign.path
    if config.command != TrainConfig.command:
        raise UserError(
            f"{source.format.title} saved {path}, so `megatron {config.command}` cannot resume it. "
            "To start from its weights, name it in --pretrained-checkpoint."
        )
    ignored_1p = (
        source.args.get("apply_layernorm_1p") and not source.format.model.apply_layernorm_1p
    )
    if ignored_1p and config.model.apply_layernorm_1p:
        raise UserError(f"the code that saved {path} ignores --apply-layernorm-1p. Drop the flag.")
    _require_same_architecture(config.model, source.format.model, path)
    model_changes = changes_to(source.format.model, config.model)
    if wishes.finetune or source.iteration == 0:
        notices = f"Starting at iteration 0 with the weights of {path}.", *model_changes
        return ResumePoint(foreign=foreign, notices=notices)
    with source.reading():
        past = foreign.counters(), foreign.batch_schedule()
        resume = ResumePoint(None, False, *past, foreign=foreign)
        if config.run.eval_only:
            notices = f"Evaluating {path}.", *model_changes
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
    if model.positions == "absolute":
        require_positions(trained, model.max_position_embeddings, str(path))
    require_original_length(trained, model, str(path))
    for name, now in model.architecture().items():
        if (before := trained.architecture()[name]) != now:
            then = "without it" if before is None else f"with {before}"
            raise UserError(
                f"{name} is {'unset' if now is None else now}, but {path} was trained "
                f"{then}. "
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
