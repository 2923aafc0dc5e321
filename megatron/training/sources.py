"""Pins down the trained models that a run names: its starting, reference and reward models.

A folder of checkpoints means its latest only when a run starts. From then on it means that one.
"""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from megatron.checkpoint.folder import foreign_checkpoints, is_checkpoint, own_checkpoints
from megatron.checkpoint.manifest import MANIFEST
from megatron.checkpoint.save import first_claimed
from megatron.config.errors import UserError
from megatron.config.fields import Config, flag_name
from megatron.config.job import Opened
from megatron.config.maths import model_flags
from megatron.config.training import TrainConfig
from megatron.data.hub import unpinned
from megatron.pretrained.fingerprint import model_fingerprint
from megatron.pretrained.inheritance import open_pretrained
from megatron.pretrained.reader import Pretrained
from megatron.training.identity import Input
from megatron.training.resume import ResumePoint

C = TypeVar("C", bound=Config)

_SOURCE = "pretrained_checkpoint"


def with_exact_models(config: TrainConfig, resume: ResumePoint, opened: Opened) -> TrainConfig:
    """The config with one checkpoint in place of each folder of them."""
    exact, stored = {}, _stored_models(config, resume)
    for flag, name in model_flags(config).items():
        if flag == _SOURCE and resume.pretrained:
            exact[flag] = resume.pretrained.name
        elif held := _checkpoints_in(name):
            used = Path(stored[flag].name).name if flag in stored else None
            kept = [str(path) for path in held if path.name == used]
            exact[flag] = kept[0] if kept else open_pretrained(name, opened=opened).name
    return _replaced(config, exact) if exact else config


def identify_models(
    typed: TrainConfig,
    exact: TrainConfig,
    resume: ResumePoint,
    companions: Sequence[Pretrained],
    opened: Opened,
) -> dict[str, Input]:
    """The run's models, which must be a resumed run's. It keeps reading the `companions`."""
    stored, in_use = _stored_models(typed, resume), {each.name: each for each in companions}
    models = dict(stored)
    for flag, name in model_flags(exact).items():
        given, before = model_flags(typed)[flag], stored.get(flag)
        if before and before.name == unpinned(given):  # Earlier releases stored no commit.
            given = before.name
        if source := in_use.get(name) or (resume.pretrained if flag == _SOURCE else None):
            models[flag] = Input(name, model_fingerprint(source))
            if before:
                _require_same(flag, given, models[flag], before, resume)
        elif before and before.fingerprint and _names_another_source(typed, given, before):
            models[flag] = Input(name, model_fingerprint(open_pretrained(name, opened=opened)))
            _require_same(flag, given, models[flag], before, resume)
    return models


def _stored_models(config: TrainConfig, resume: ResumePoint) -> dict[str, Input]:
    past = resume.past_identity
    return past.models if past and past.command == config.command else {}


def _names_another_source(config: TrainConfig, given: str, before: Input) -> bool:
    """Whether the starting model's name is new. Under its old name it may have changed."""
    known = before.name, Path(before.name).parent, config.checkpoint.load, config.checkpoint.save
    return not (config.run.eval_only or any(_is_same_place(given, each) for each in known if each))


def _require_same(flag: str, given: str, now: Input, before: Input, resume: ResumePoint) -> None:
    assert resume.checkpoint
    path, cause = resume.checkpoint.path, None
    fix = f"Give {flag_name(flag)} that model, wherever it is now"
    if before.fingerprint:
        if before.fingerprint != now.fingerprint:
            cause = f"{before.name} as it was then, and {now.name} now holds other weights"
    elif not any(_is_same_place(before.name, each) for each in (given, Path(given).parent)):
        cause = f"{before.name}, not {given}"
        fix = "Give that name. If the model has moved, leave a symbolic link in its place"
    elif _has_grown_since(given, path):
        cause = f"one of the checkpoints in {given}, which has gained {Path(now.name).name} since"
        fix = f"Give {flag_name(flag)} the iter_* folder that was the latest then"
    if cause:
        raise UserError(
            f"the {flag_name(flag)} of {path} was {cause}. {fix}. For a new run, use another "
            "folder for --save and --load."
        )


def _has_grown_since(folder: str, resumed: Path) -> bool:
    """Whether a folder has gained a checkpoint since the run began, by the files' times."""
    held = [path / MANIFEST for path in _checkpoints_in(folder) if (path / MANIFEST).exists()]
    started = min((resumed / MANIFEST).stat().st_mtime, first_claimed(resumed.parent))
    return len(held) > 1 and held[-1].stat().st_mtime > started


def _checkpoints_in(name: str) -> list[Path]:
    path = Path(name)
    if not path.is_dir() or is_checkpoint(path):
        return []
    return [*foreign_checkpoints(path), *own_checkpoints(path).values()]


def _is_same_place(one: str | Path, other: str | Path) -> bool:
    return Path(one).resolve() == Path(other).resolve()


def _replaced(config: C, values: dict[str, str]) -> C:
    changes: dict[str, object] = {}
    for field in dataclasses.fields(config):
        if isinstance(value := getattr(config, field.name), Config):
            changes[field.name] = _replaced(value, values)
        elif field.name in values:
            changes[field.name] = values[field.name]
    return dataclasses.replace(config, **changes)
