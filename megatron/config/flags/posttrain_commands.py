"""From the commands of post-training to checked settings."""

import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from megatron.config.batch import RUN_LENGTHS
from megatron.config.errors import UserError
from megatron.config.fields import flag_name
from megatron.config.flags.building import build_config, field_names
from megatron.config.flags.command_line import Inherit, make_request, refuse_auto_layout
from megatron.config.flags.job_parser import REMARKS, JobParser
from megatron.config.job import Request
from megatron.config.model import Z_LOSS_FLAGS
from megatron.config.own_code import CODE_FLAGS
from megatron.config.posttrain import (
    PostTrainConfig,
    PpoConfig,
    RewardConfig,
    RlConfig,
    RlhfConfig,
    SftConfig,
)

STEPS: tuple[type[PostTrainConfig], ...] = SftConfig, RewardConfig, PpoConfig
_DEFAULT_ANSWER_LENGTH = 256
_ROW_LENGTHS = "seq_length", "max_prompt_seq_len"
_WEIGHTED = re.compile(r"(.+):([-+.\deE]+)")

Given = dict[str, Any]


def posttrain_parser(config: type[PostTrainConfig]) -> JobParser:
    return JobParser(config.command, config, defaults=config.defaults)


def rlhf_parser() -> JobParser:
    parser = JobParser("rlhf", RlhfConfig, defaults=PostTrainConfig.defaults)
    for step in STEPS:
        parser.add_config(step)
    return parser


def step_request(
    config: type[PostTrainConfig],
    given: Given,
    environ: Mapping[str, str] | None,
    inherit: Inherit,
    kept: Given | None = None,
) -> Request[PostTrainConfig]:
    """`kept` are the values that a resumed run had, for flags that are not given."""
    refuse_auto_layout(given)
    typed, given = given, (kept or {}) | given
    if "pretrained_checkpoint" not in given:
        raise UserError("add the required --pretrained-checkpoint.")
    flags = dict(inherit(_with_defaults(config, given)))
    if "seq_length" not in given and issubclass(config, RlConfig):
        flags |= _rollout_lengths(given, flags["seq_length"])
    if given.keys() & _ROW_LENGTHS:
        flags.setdefault("max_cut_share", 1.0)
    if "epochs" in given and (others := [name for name in RUN_LENGTHS if name in given]):
        raise UserError(f"--epochs and {flag_name(others[0])} exclude each other. Keep one.")
    if "epochs" in given:  # Only the records can tell the length, so this one stands in.
        flags[length_flag(given)] = 1 << 30
    for name in (name for name in given if re.fullmatch(r"(train_|valid_|test_|)data_path", name)):
        flags[name] = _in_megatrons_spelling(given[name])
    for name in (name for name in Z_LOSS_FLAGS if flags.pop(name, None)):
        flags["without_effect"] = *flags.get("without_effect", ()), flag_name(name)
    untyped = config.defaults.keys() - given.keys()
    return make_request(config, flags, environ, untyped, typed)


def length_flag(given: Given) -> str:
    """The one that --epochs stands for: it must count as the other flags do."""
    growing = "rampup_batch_size", "step_batch_size_schedule"
    by_samples = any(name.endswith("_samples") or name in growing for name in given)
    return "train_samples" if by_samples else "train_iters"


def sets_batch_size(given: Given) -> bool:
    """Whether other flags than --global-batch-size may say what it is."""
    return bool(given.keys() & {"step_batch_size_schedule", "deepspeed_config"})


def rlhf_steps(argv: Sequence[str]) -> dict[type[PostTrainConfig], Given]:
    return steps_of(rlhf_parser().given(argv), argv)


def steps_of(given: Given, argv: Sequence[str]) -> dict[type[PostTrainConfig], Given]:
    """Each step's flags: those that it knows of the common ones, and then its own."""
    own = dict(build_config(RlhfConfig, given).flags())
    if (folder := given.get("save")) is None:
        raise UserError("add the required --save.")
    if given.pop("load", folder).resolve() != folder.resolve():
        raise UserError("`megatron rlhf` resumes from its --save by itself. Drop --load.")
    steps, known_to_any, acting = {}, set[str](), {*REMARKS}
    for step in STEPS:
        name, known = step.command, {*field_names(step), *REMARKS}
        flags = {"stage_split": "2,4,4"} | {k: v for k, v in given.items() if k in known}
        flags |= {"save": folder / name, "load": folder / name}
        for output in ("tensorboard_dir", "log_path", "profile"):
            flags |= {output: given[output] / name} if output in given else {}
        if metrics := given.get("metrics_file"):
            flags["metrics_file"] = metrics.with_stem(f"{metrics.stem}-{name}")
        if title := given.get("wandb_exp_name"):
            flags["wandb_exp_name"] = f"{title}-{name}"
        try:
            alone = posttrain_parser(step).given(shlex.split(own[f"{name}_flags"]))
        except ValueError as error:
            raise UserError(f"in --{name}-flags: {error}") from None
        is_typed = any(word.partition("=")[0] == f"--{name}-flags" for word in argv)
        if not is_typed and (code := alone.keys() & CODE_FLAGS):
            raise UserError(
                f"{name}-flags in the --config file has {flag_name(min(code))}, but only the "
                "command line may name Python code. Move it there."
            )
        made = {
            "save",
            "load",
            *(("pretrained_checkpoint", "reward_checkpoint") * (step is PpoConfig)),
        }
        if taken := made & {*alone, *given.keys() & {"reward_checkpoint"}}:
            raise UserError(f"`megatron rlhf` sets {name}'s {flag_name(min(taken))}. Drop it.")
        if alone.keys() & {"epochs", *RUN_LENGTHS}:
            flags = {k: v for k, v in flags.items() if k not in ("epochs", *RUN_LENGTHS)}
        remarks = {k: (*flags[k], *alone[k]) for k in flags.keys() & alone.keys() & {*REMARKS}}
        steps[step] = flags | alone | remarks
        known_to_any |= known
        acting |= {k for k in flags if alone.get(k, flags[k]) == flags[k]}
    if beaten := [flag_name(k) for k in given if k in known_to_any - acting]:
        steps[SftConfig]["notices"] = (
            *steps[SftConfig].get("notices", ()),
            "These have no effect, since every step that takes them has its own: "
            f"{' '.join(beaten)}. Put them in --sft-flags, --reward-flags or --ppo-flags.",
        )
    return steps


def _rollout_lengths(given: Given, longest: int) -> Given:
    """Most of the model's length is left for the prompts, since answers take long to generate."""
    prompt, answer = (given.get(f"max_{part}_seq_len") for part in ("prompt", "answer"))
    if answer and answer >= longest and not prompt:
        raise UserError(
            f"--max-answer-seq-len {answer} leaves a prompt no room in the default --seq-length "
            f"of {longest}. Add --max-prompt-seq-len, or lower it."
        )
    if not answer:
        answer = min(_DEFAULT_ANSWER_LENGTH, max(1, longest - prompt) if prompt else longest // 2)
    return {"max_answer_seq_len": answer, "seq_length": prompt + answer if prompt else longest}


def _with_defaults(config: type[PostTrainConfig], given: Given) -> Given:
    has_own_splits = any(re.match("(train|valid|test)_(data|weighted)", name) for name in given)
    idle = {"split": has_own_splits, "lora_lr": not given.get("lora_rank")}
    idle["global_batch_size"] = sets_batch_size(given)
    return {name: value for name, value in config.defaults.items() if not idle.get(name)} | given


def _in_megatrons_spelling(words: Sequence[str]) -> tuple[str, ...]:
    """OpenChatKit's a.jsonl:0.2,b.jsonl is 0.2 a.jsonl 1 b.jsonl."""
    if all(Path(word).exists() or not re.search("[:,]", word) for word in words):
        return tuple(words)
    parts = [part.strip() for word in words for part in word.split(",") if part.strip()]
    matches = ((part, _WEIGHTED.fullmatch(part)) for part in parts)
    return tuple(word for part, m in matches for word in ((m[2], m[1]) if m else ("1", part)))
