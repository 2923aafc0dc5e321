"""Where a run starts: afresh, from a trained model, or from a checkpoint that it continues.

A requeued job runs the same command again. So whatever --load says, a run whose --save already
holds its own progress goes on from there, and one that finds another run's there is refused.
"""

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path

from megatron.checkpoint.choice import Choice, choose_checkpoint
from megatron.checkpoint.foreign import latest_foreign
from megatron.checkpoint.load import Checkpoint
from megatron.checkpoint.manifest import Damaged
from megatron.checkpoint.save import was_ever_claimed
from megatron.config.batch import DefaultSize
from megatron.config.errors import UserError
from megatron.config.job import Opened
from megatron.config.model import ModelConfig
from megatron.config.plural import counted
from megatron.config.run import CheckpointConfig
from megatron.config.training import TrainConfig
from megatron.data.files import JSON
from megatron.data.tokenizer import Tokenizer
from megatron.pretrained.foreign.model import ForeignCheckpoint
from megatron.pretrained.inheritance import open_pretrained
from megatron.training.batch_schedule import BatchSchedule
from megatron.training.identity import Identity
from megatron.training.resume import ResumePoint, from_checkpoint, from_foreign
from megatron.training.rollbacks import all_rollbacks
from megatron.training.snapshot import Snapshot
from megatron.training.takeover import Takeover


def find_resume_point(
    config: TrainConfig,
    tokenizer: Tokenizer,
    is_restart: bool = False,
    damage: Sequence[Damaged] = (),
    identity: Identity | None = None,
    opened: Opened | None = None,
) -> ResumePoint:
    """Finds where the run starts. The caller may have its `identity` already."""
    resume = _find(
        config, tokenizer, is_restart, damage, identity or Identity.of(config, tokenizer), opened
    )
    resume = _with_later_rollbacks(resume)
    theirs = latest_foreign(save) if config.saves and (save := config.checkpoint.save) else None
    return dataclasses.replace(resume, beside=theirs.iteration) if theirs else resume


def find_progress(config: TrainConfig, tokenizer: Tokenizer) -> ResumePoint:
    """How far the run of these flags has come, with or without --load. It needs no moments."""
    wishes, identity = config.checkpoint, Identity.of(config, tokenizer)
    with contextlib.suppress(UserError):  # Another run in --save matters only to one that saves.
        wishes = _own_progress(config, identity) or wishes
    reading = dataclasses.replace(
        config, checkpoint=dataclasses.replace(wishes, no_load_optim=True)
    )
    return find_resume_point(reading, tokenizer, identity=identity)


def _with_later_rollbacks(resume: ResumePoint) -> ResumePoint:
    if not (resume.path and resume.counters.iteration):
        return resume
    own = resume.batch_schedule.rollbacks
    rollbacks = all_rollbacks(resume.path, own)
    schedule = dataclasses.replace(resume.batch_schedule, rollbacks=rollbacks)
    notices = [
        f"Rollback {number} skips samples {each.start} to {each.stop - 1}."
        for number, each in enumerate(rollbacks[len(own) :], len(own) + 1)
    ]
    return dataclasses.replace(
        resume,
        batch_schedule=schedule,
        has_rolled_back=rollbacks != own,
        notices=(*resume.notices, *notices),
    )


def _find(
    config: TrainConfig,
    tokenizer: Tokenizer,
    is_restart: bool,
    damage: Sequence[Damaged],
    identity: Identity,
    opened: Opened | None,
) -> ResumePoint:
    wishes = config.checkpoint
    only_resumes = wishes.loads_own_saves and not (wishes.finetune or wishes.no_load_optim)
    if is_restart or (wishes.load and not only_resumes):
        wishes = _own_progress(config, identity) or wishes
    if wishes.load is None:
        return dataclasses.replace(_new_run(config, opened), repeats_itself=is_restart)
    choice = choose_checkpoint(wishes, damage)
    if choice.checkpoint:
        resume = from_checkpoint(choice.checkpoint, wishes, config, tokenizer, identity)
    elif choice.foreign:
        source = ForeignCheckpoint(choice.foreign, config.model)
        resume = from_foreign(Takeover(source, config, tokenizer), wishes)
    elif not wishes.pretrained_checkpoint and (wishes.finetune or config.run.eval_only):
        raise UserError(f"--load {wishes.load} holds no weights to start from. Correct it.")
    else:
        resume = _new_run(config, opened)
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


def with_resumed_defaults(config: TrainConfig, data_size: int, is_restart: bool) -> TrainConfig:
    """The config with a resumed run's batch size and form of GELU, where no flag states them."""
    batch, model, wishes = config.batch, config.model, config.checkpoint
    is_stated = config.deepspeed.deepspeed and config.deepspeed.deepspeed_config
    needs_size = isinstance(batch.global_batch_size, DefaultSize) and not is_stated
    # Without biases Megatron has no fused GELU, and so takes the erf form.
    needs_form = model.disable_bias_linear and model.nonlinearity == "gelu_tanh"
    needs_form &= not (model.openai_gelu or model.gate or wishes.pretrained_checkpoint)
    if not (needs_size or needs_form):
        return config
    path, trained, size = _stored_settings(config, is_restart)
    if needs_form and (trained is None or trained.nonlinearity == "gelu_erf"):
        model = dataclasses.replace(model, no_bias_gelu_fusion=True)
    if needs_size and size and not config.run.eval_only:
        if size % (batch.micro_batch_size * data_size):
            raise UserError(
                f"the run in {path} has batches of {size}, which is no multiple of "
                f"--micro-batch-size {batch.micro_batch_size} x "
                f"{counted(data_size, 'data-parallel rank')}. Change one of those, or set another "
                "--global-batch-size."
            )
        batch = dataclasses.replace(batch, global_batch_size=size)
    return dataclasses.replace(config, batch=batch, model=model)


def past_batches(config: TrainConfig, tokenizer: Tokenizer) -> BatchSchedule:
    """The batches of the run that these flags continue. It reads no weights and no data."""
    choice, goes_on = _to_be_loaded(config, is_restart=False)
    if goes_on and choice.checkpoint:
        return Snapshot.from_json(choice.checkpoint.manifest.run).batch_schedule
    if goes_on and choice.foreign:
        source = ForeignCheckpoint(choice.foreign, config.model)
        with source.reading():
            return Takeover(source, config, tokenizer).batch_schedule()
    return BatchSchedule()


def _to_be_loaded(config: TrainConfig, is_restart: bool) -> tuple[Choice, bool]:
    """The checkpoint that a run will load, and whether the run goes on from its iteration."""
    wishes = config.checkpoint
    own = _own_checkpoint(config) if wishes.load or is_restart else None
    choice = Choice(own) if own or not wishes.load else choose_checkpoint(wishes)
    return choice, bool(own) or not wishes.finetune


def _stored_settings(
    config: TrainConfig, is_restart: bool
) -> tuple[Path | None, ModelConfig | None, int | None]:
    """The checkpoint that a run will load, its model, and its batch size if the run goes on."""
    choice, goes_on = _to_be_loaded(config, is_restart)
    if checkpoint := choice.checkpoint:
        flags = checkpoint.manifest.run["flags"]
        size = flags.get("global_batch_size") if goes_on else None
        return checkpoint.path, ModelConfig.from_stored(flags), size
    if choice.foreign and (theirs := ForeignCheckpoint(choice.foreign, config.model)).args:
        size = theirs.args.get("global_batch_size") if goes_on and theirs.iteration else None
        return theirs.path, theirs.model, size
    return None, None, None


def _new_run(config: TrainConfig, opened: Opened | None) -> ResumePoint:
    if (name := config.checkpoint.pretrained_checkpoint) is None:
        untrained = ("There is no --load, so this evaluates random weights.",)
        return ResumePoint(notices=untrained if config.run.eval_only else ())
    source = open_pretrained(name, config.tokenizer, opened)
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
        if named := _fingerprint(choose_checkpoint(wishes)):
            return named == run.get("loaded")
    return False


def _fingerprint(choice: Choice) -> str | None:
    if choice.foreign:
        return ForeignCheckpoint(choice.foreign).fingerprint
    return choice.checkpoint.fingerprint if choice.checkpoint else None
