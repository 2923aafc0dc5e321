"""From the commands of post-training to checked settings."""

import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from megatron.config.command_line import Inherit, Request, settle
from megatron.config.errors import UserError
from megatron.config.legacy import add_legacy_flags
from megatron.config.parser import FlagParser, build_config, field_names
from megatron.config.posttrain import (
    PostTrainConfig,
    PpoConfig,
    RewardConfig,
    RlhfConfig,
    SftConfig,
)

STEPS: tuple[type[PostTrainConfig], ...] = SftConfig, RewardConfig, PpoConfig
_DEFAULT_LENGTH = 512
_WEIGHTED = re.compile(r"(.+):([-+.\deE]+)")

Given = dict[str, Any]


def posttrain_parser(config: type[PostTrainConfig]) -> FlagParser:
    parser = FlagParser(config.command, config, defaults=config.defaults)
    add_legacy_flags(parser)
    return parser


def rlhf_parser() -> FlagParser:
    parser = FlagParser("rlhf", RlhfConfig, defaults=PostTrainConfig.defaults)
    for step in STEPS:
        parser.add_config(step)
    add_legacy_flags(parser)
    return parser


def settle_step(
    config: type[PostTrainConfig], given: Given, environ: Mapping[str, str], inherit: Inherit
) -> Request:
    if "pretrained_checkpoint" not in given:
        raise UserError("add the required --pretrained-checkpoint.")
    flags = dict(inherit(_with_defaults(config, given)))
    if "seq_length" not in given:
        stated = [given.get(f"max_{part}_seq_len") for part in ("prompt", "answer")]
        flags["seq_length"] = min(flags["seq_length"], _DEFAULT_LENGTH)
        flags["seq_length"] = sum(filter(None, stated)) if all(stated) else flags["seq_length"]
    for name in (name for name in given if re.fullmatch(r"(train_|valid_|test_|)data_path", name)):
        flags[name] = _in_megatrons_spelling(given[name])
    return settle(flags, environ, kind=config, untyped=config.defaults.keys() - given.keys())


def rlhf_steps(argv: Sequence[str]) -> dict[type[PostTrainConfig], Given]:
    """Each step's flags: those that it knows of the common ones, and then its own."""
    given = rlhf_parser().given(argv)
    own = dict(build_config(RlhfConfig, given).flags())
    if (folder := given.get("save")) is None:
        raise UserError("add the required --save.")
    if given.pop("load", folder).resolve() != folder.resolve():
        raise UserError("`megatron rlhf` resumes from its --save by itself. Drop --load.")
    steps = {}
    for step in STEPS:
        name, known = step.command, {*field_names(step), "without_effect"}
        flags = {"stage_split": "2,4,4"} | {k: v for k, v in given.items() if k in known}
        flags |= {"save": folder / name, "load": folder / name}
        for output in ("tensorboard_dir", "log_path", "profile"):
            flags |= {output: given[output] / name} if output in given else {}
        if metrics := given.get("metrics_file"):
            flags["metrics_file"] = metrics.with_stem(f"{metrics.stem}-{name}")
        try:
            alone = posttrain_parser(step).given(shlex.split(own[f"{name}_flags"]))
        except ValueError as error:
            raise UserError(f"in --{name}-flags: {error}") from None
        made = {
            "save",
            "load",
            *(("pretrained_checkpoint", "reward_checkpoint") * (step is PpoConfig)),
        }
        if taken := made & {*alone, *given.keys() & {"reward_checkpoint"}}:
            raise UserError(
                f"`megatron rlhf` sets {name}'s --{min(taken).replace('_', '-')}. Drop it."
            )
        steps[step] = flags | alone
    return steps


def _with_defaults(config: type[PostTrainConfig], given: Given) -> Given:
    has_own_splits = any(re.match("(train|valid|test)_(data|weighted)", name) for name in given)
    defaults = {k: v for k, v in config.defaults.items() if not (k == "split" and has_own_splits)}
    return defaults | given


def _in_megatrons_spelling(words: Sequence[str]) -> tuple[str, ...]:
    """OpenChatKit's a.jsonl:0.2,b.jsonl is 0.2 a.jsonl 1 b.jsonl."""
    if all(Path(word).exists() or not re.search("[:,]", word) for word in words):
        return tuple(words)
    parts = [part.strip() for word in words for part in word.split(",") if part.strip()]
    matches = ((part, _WEIGHTED.fullmatch(part)) for part in parts)
    return tuple(word for part, m in matches for word in ((m[2], m[1]) if m else ("1", part)))
