"""Where a run starts from, and what it stores so that another can start where it stops."""

import contextlib
import dataclasses
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from megatron.checkpoint.choice import choose_checkpoint
from megatron.checkpoint.load import Checkpoint
from megatron.checkpoint.manifest import Damaged
from megatron.checkpoint.pretrained import Pretrained
from megatron.checkpoint.save import was_ever_claimed
from megatron.config.errors import UserError
from megatron.config.fields import Config, flag_name
from megatron.config.model import ModelConfig
from megatron.config.run import CheckpointConfig
from megatron.config.training import TrainConfig
from megatron.data.files import JSON
from megatron.data.tokenizer import Tokenizer
from megatron.hf.inheritance import open_pretrained
from megatron.optim.learning_rate import LearningRateSchedule
from megatron.optim.loss_scale import LossScale
from megatron.training.itinerary import Itinerary

#: Of the flags in `_changes`, those that act only on a new run or on no training step.
_BESIDE_THE_POINT = ("init_method_std", "initial_loss_scale", "eval_", "exit_", "kill_", "check_")


@dataclass
class Counters:
    iteration: int = 0
    #: Samples that led to an update. The learning rate follows these.
    applied_samples: int = 0
    #: Of each validation group.
    validated_samples: int = 0
    #: Since the optimizer's moments were zero.
    updates: int = 0
    overflows_in_a_row: int = 0


@dataclass(frozen=True)
class Snapshot:
    """All of a run but its tensors: the `run` entry of a checkpoint's manifest."""

    flags: dict[str, JSON]
    architecture: dict[str, JSON]
    tokenizer: dict[str, JSON]
    counters: Counters
    itinerary: Itinerary
    data: JSON
    learning_rate: LearningRateSchedule
    #: If it is dynamic.
    loss_scale: LossScale | None

    @classmethod
    def of_import(cls, source: Pretrained, tokenizer: Tokenizer) -> Self:
        """A run that has yet to start."""
        flags = stored_flags(source.model) | {"imported_dtype": source.dtype}
        model = flags, source.model.architecture(), tokenizer.description()
        return cls(*model, Counters(), Itinerary(), None, LearningRateSchedule(0, 0), None)

    def to_json(self) -> JSON:
        return asdict(self) | {"itinerary": self.itinerary.to_json()}

    @classmethod
    def from_json(cls, stored: JSON) -> Self:
        counters = Counters(**stored["counters"])
        return cls(
            stored["flags"],
            stored["architecture"],
            stored["tokenizer"],
            counters,
            Itinerary.from_json(stored["itinerary"], counters.iteration),
            stored["data"],
            LearningRateSchedule(**stored["learning_rate"]),
            stored["loss_scale"] and LossScale(**stored["loss_scale"]),
        )


@dataclass(frozen=True)
class Origin:
    """By default, a new run."""

    checkpoint: Checkpoint | None = None
    loads_moments: bool = False
    counters: Counters = field(default_factory=Counters)
    itinerary: Itinerary = field(default_factory=Itinerary)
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

    @property
    def continued(self) -> Path | None:
        """The checkpoint whose history the run goes on with."""
        if self.checkpoint is None:
            return None
        is_at_it = self.counters.iteration == self.checkpoint.manifest.run["counters"]["iteration"]
        return self.checkpoint.path if is_at_it else None


def find_origin(
    config: TrainConfig,
    tokenizer: Tokenizer,
    is_restart: bool = False,
    damage: Sequence[Damaged] = (),
) -> Origin:
    wishes = config.checkpoint
    only_resumes = wishes.loads_own_saves and not (wishes.finetune or wishes.no_load_optim)
    if is_restart or (wishes.load and not only_resumes):
        wishes = _own_progress(config) or wishes
    if wishes.load is None:
        return dataclasses.replace(_new_run(config), repeats_itself=is_restart)
    choice = choose_checkpoint(wishes, damage)
    has_weights = choice.checkpoint or wishes.pretrained_checkpoint
    if not has_weights and (wishes.finetune or config.run.eval_only):
        raise UserError(f"--load {wishes.load} holds no weights to start from. Correct it.")
    origin = (
        _from(choice.checkpoint, wishes, config, tokenizer)
        if choice.checkpoint
        else _new_run(config)
    )
    has_run = choice.checkpoint is not None or was_ever_claimed(wishes.load)
    return dataclasses.replace(
        origin,
        notices=(*choice.notices, *origin.notices),
        superseded=choice.superseded if origin.continued and config.saves else (),
        repeats_itself=config.saves and (is_restart or (wishes.loads_own_saves and has_run)),
    )


def _new_run(config: TrainConfig) -> Origin:
    if (name := config.checkpoint.pretrained_checkpoint) is None:
        untrained = ("There is no --load, so this evaluates random weights.",)
        return Origin(notices=untrained if config.run.eval_only else ())
    source = open_pretrained(name)
    changes = _changes(source.model.canonical(), config.model.canonical())
    notices = *source.notices, f"The weights are those of {source.name}.", *changes
    return Origin(pretrained=source, notices=notices)


def _own_progress(config: TrainConfig) -> CheckpointConfig | None:
    """How to resume from --save, whatever --load says, if this very command has saved there."""
    save = config.checkpoint.save
    resuming = dataclasses.replace(
        config.checkpoint,
        load=save,
        load_iteration=None,
        finetune=False,
        no_load_optim=config.checkpoint.no_save_optim,
    )
    latest = None
    with contextlib.suppress(UserError):  # what is wrong with --save is said under that name
        latest = choose_checkpoint(resuming).checkpoint if config.saves else None
    if latest is None:
        return None
    flags = run_flags(config) | {"local_rank": None}
    return resuming if latest.manifest.run["flags"] | {"local_rank": None} == flags else None


def _from(
    checkpoint: Checkpoint, wishes: CheckpointConfig, config: TrainConfig, tokenizer: Tokenizer
) -> Origin:
    path = checkpoint.path
    past = Snapshot.from_json(checkpoint.manifest.run)
    _require_same_model(config, tokenizer, past, checkpoint)
    if wishes.finetune or past.counters.iteration == 0:
        notices = (
            f"Starting at iteration 0 with the weights of {path}.",
            *_changes(past.flags, stored_flags(config.model)),
        )
        return Origin(checkpoint, notices=notices)
    origin = Origin(checkpoint, False, past.counters, past.itinerary, past.data)
    if config.run.eval_only:
        return dataclasses.replace(
            origin,
            notices=(f"Evaluating {path}.", *_changes(past.flags, stored_flags(config.model))),
        )

    if (command := past.flags.get("command", "pretrain")) != config.command:
        raise UserError(
            f"`megatron {command}` saved {path}, so `megatron {config.command}` cannot resume it. "
            "To start from its weights, name it in --pretrained-checkpoint."
        )
    sections = config.model, config.batch, config.data, config.optimizer, config.precision
    notices = (
        f"Resuming from {path}.",
        *_changes(past.flags, stored_flags(*sections, config.run, *config.own_sections())),
    )
    if wishes.no_load_optim:
        # Megatron counts the schedule as part of the optimizer; DeepSpeed does not.
        keeps_schedule = config.deepspeed.deepspeed
        restarted = "moments" if keeps_schedule else "moments and the learning rate"
        applied = past.counters.applied_samples if keeps_schedule else 0
        return dataclasses.replace(
            origin,
            counters=dataclasses.replace(past.counters, updates=0, applied_samples=applied),
            learning_rate=past.learning_rate if keeps_schedule else None,
            notices=(*notices, f"The {restarted} start again, as --no-load-optim asks."),
        )
    if past.flags["no_save_optim"] or past.flags["optimizer"] != config.optimizer.optimizer:
        raise UserError(
            f"{path} holds no state for --optimizer {config.optimizer.optimizer}. "
            "Add --no-load-optim to go on with a fresh one."
        )
    return dataclasses.replace(
        origin,
        loads_moments=True,
        learning_rate=past.learning_rate,
        loss_scale=past.loss_scale if config.precision.has_dynamic_scale else None,
        notices=notices,
    )


def settle_learning_rate(
    config: TrainConfig, origin: Origin
) -> tuple[LearningRateSchedule, list[str]]:
    """The schedule to follow, and what to tell the user if the flags and the checkpoint differ."""
    new, old = LearningRateSchedule.of(config.learning_rate, config.batch), origin.learning_rate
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


def run_flags(config: TrainConfig) -> dict[str, JSON]:
    return stored_flags(config) | {"command": config.command}


def stored_flags(*sections: Config) -> dict[str, JSON]:
    flags = {name: value for section in sections for name, value in section.flags()}
    return json.loads(json.dumps(flags, default=str))


def _require_same_model(
    config: TrainConfig, tokenizer: Tokenizer, past: Snapshot, checkpoint: Checkpoint
) -> None:
    trained = ModelConfig.from_stored(past.flags).architecture()
    for name, now in config.model.architecture().items():
        if (before := trained[name]) != now:
            raise UserError(
                f"{name} is {now}, but {checkpoint.path} was trained with {before}. "
                "Use the checkpoint's model flags."
            )
    if past.tokenizer["fingerprint"] != tokenizer.fingerprint:
        raise UserError(
            f"{checkpoint.path} was trained with another tokenizer. Its own is in "
            f"{checkpoint.path / 'tokenizer'}: use that."
        )


def _changes(before: dict[str, JSON], now: dict[str, JSON]) -> list[str]:
    """Flags beat the checkpoint, so say where that changes the maths."""
    changes = [
        f"{flag_name(name)} {before[name]} -> {value}"
        if not isinstance(value, list) or len(str(value)) < 80
        else flag_name(name)
        for name, value in now.items()
        if before.get(name, value) != value and not name.startswith(_BESIDE_THE_POINT)
    ]
    return [f"Changed since then, and now in force: {', '.join(changes)}"] if changes else []
