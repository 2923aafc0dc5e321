"""A command that runs a trained model is a training command that does not train."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TypeVar

from megatron.config.errors import UserError
from megatron.config.fields import flag_name
from megatron.config.flags.command_line import Inherit, Request, settle
from megatron.config.flags.legacy import add_legacy_flags
from megatron.config.flags.parser import FlagParser, build_config
from megatron.config.inference import GenerateConfig, ModelCommandConfig
from megatron.config.launch import LaunchConfig
from megatron.config.model import ModelConfig
from megatron.config.parallel import ParallelConfig
from megatron.config.tokenizer import TokenizerConfig
from megatron.config.training import TrainConfig

C = TypeVar("C", bound=ModelCommandConfig)

#: With their help, where training's does not fit.
_SHOWN = {
    "nproc": "",
    "device": "",
    "tensor_model_parallel_size": "",
    "pipeline_model_parallel_size": "",
    "chat_template": "Use this chat template: a Jinja file, or another model's. It implies --chat.",
    "bf16": "Run the model in bfloat16.",
    "fp16": "Run the model in float16.",
    "cuda_graph_impl": "none launches every kernel from Python. The other values all mean that a "
    "GPU decodes by CUDA graph, unless TP or PP is above 1.",
}
_SHOWN_FOR_SAMPLING = {"seed": "Fixes the tokens that sampling draws."}
_ALSO_USED = """
    attention_backend tf32 deterministic_mode fp32_residual_connection log_level log_level_replica
    skip_memory_check without_effect
"""


def _shown(own: type[ModelCommandConfig]) -> dict[str, str]:
    return _SHOWN | _SHOWN_FOR_SAMPLING if own is GenerateConfig else _SHOWN


def model_parser(command: str, own: type[ModelCommandConfig]) -> FlagParser:
    """Megatron's scripts pass their training flags too. Those stay out of --help."""
    parser = FlagParser(command, own)
    parser.add_config(TrainConfig, shown=_shown(own))
    add_legacy_flags(parser)
    return parser


def read_model_request(
    command: str, own: type[C], argv: Sequence[str], environ: Mapping[str, str], inherit: Inherit
) -> tuple[Request, C]:
    given = model_parser(command, own).given(argv)
    is_chat = "chat_template" in given or (own is GenerateConfig and "system" in given)
    config = build_config(own, given | {"chat": True} if is_chat else given)
    if iteration := given.get("load_iteration"):
        raise UserError(
            f"in place of --load-iteration, use --load {config.load}/iter_{iteration:07d}."
        )
    sections = ModelConfig, TokenizerConfig, ParallelConfig, LaunchConfig
    used = {field.name for section in sections for field in dataclasses.fields(section)}
    used |= {*_shown(own), *_ALSO_USED.split(), "seq_length"}
    # A decoding step has one position to share, and replicas take different numbers of them.
    used -= {"sequence_parallel", "zero_stage", "seq_length"} if own is GenerateConfig else set()
    used -= {"zero_stage", "sequence_parallel"} if given.get("tasks") else set()
    used -= set() if own is GenerateConfig or given.get("tasks") else {"cuda_graph_impl"}
    used -= {"attention_dropout", "hidden_dropout", "init_method_std", "max_restarts"}
    unused = [flag_name(name) for name in given if name not in used | set(dict(config.flags()))]
    flags = {name: value for name, value in given.items() if name in used} | {
        "pretrained_checkpoint": config.load,
        "eval_only": True,
        "micro_batch_size": given.get("micro_batch_size", 1),
        "without_effect": (*given.get("without_effect", ()), *unused, *config.unused_flags()),
    }
    if own is GenerateConfig:
        flags["seq_length"] = 1  # for the memory check: prompts may be that short
    return settle(inherit(flags), environ), config
