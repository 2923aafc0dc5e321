"""From the command line of `generate` or `evaluate` to checked settings."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from megatron.config.errors import UserError
from megatron.config.experts import EXPERT_TRAINING_FLAGS
from megatron.config.fields import flag_name
from megatron.config.flags.building import build_config, field_names
from megatron.config.flags.command_line import Inherit, make_request, refuse_auto_layout
from megatron.config.flags.job_parser import REMARKS, JobParser
from megatron.config.inference import (
    DecodingConfig,
    GenerateConfig,
    InferenceConfig,
    ModelCommandConfig,
)
from megatron.config.job import Request
from megatron.config.launch import LaunchConfig
from megatron.config.model import Z_LOSS_FLAGS, ModelConfig
from megatron.config.parallel import ParallelConfig
from megatron.config.tokenizer import TokenizerConfig
from megatron.config.training import TrainConfig

C = TypeVar("C", bound=ModelCommandConfig)

#: With their help, where training's does not fit.
_SHOWN = {
    "customize": "",
    "nproc": "",
    "device": "",
    "tensor_model_parallel_size": "",
    "pipeline_model_parallel_size": "",
    "expert_model_parallel_size": "",
    "expert_tensor_parallel_size": "",
    "tokenizer_model": "For a model that brings no tokenizer: a SentencePiece model, or a Hugging "
    "Face folder or Hub name. The other tokenizer flags of training work too.",
    "chat_template": "Use this chat template: a Jinja file, or another model's. It implies --chat.",
    "bf16": "Run the model in bfloat16.",
    "fp16": "Run the model in float16.",
    "cuda_graph_impl": "none launches every kernel from Python. The other values all mean that a "
    "GPU decodes by CUDA graph, unless TP, PP or EP is above 1.",
}
_SHOWN_FOR_SAMPLING = {"seed": "Fixes the tokens that sampling draws."}
_SHOWN_FOR_SCORING = {"context_parallel_size": ""}
_ALSO_USED = """
    attention_backend tf32 deterministic_mode fp32_residual_connection log_level log_level_replica
    skip_memory_check
"""


def _shown(own: type[ModelCommandConfig]) -> dict[str, str]:
    return _SHOWN | (_SHOWN_FOR_SAMPLING if own is GenerateConfig else _SHOWN_FOR_SCORING)


def model_parser(command: str, own: type[ModelCommandConfig]) -> JobParser:
    """Megatron's scripts pass their training flags too. Those stay out of --help."""
    parser = JobParser(command, own)
    parser.add_config(TrainConfig, shown=_shown(own))
    return parser


def read_model_request(
    command: str, own: type[C], argv: Sequence[str], environ: Mapping[str, str], inherit: Inherit
) -> tuple[Request[InferenceConfig], C]:
    given = model_parser(command, own).given(argv)
    refuse_auto_layout(given)
    is_chat = "chat_template" in given or (own is GenerateConfig and "system" in given)
    config = build_config(own, given | {"chat": True} if is_chat else given)
    if iteration := given.get("load_iteration"):
        raise UserError(
            f"give --load the checkpoint's own folder, such as {config.load}/iter_{iteration:07d} "
            f"or global_step{iteration}, in place of its iteration."
        )
    decodes = own is GenerateConfig or "tasks" in given
    sections = ModelConfig, TokenizerConfig, ParallelConfig, LaunchConfig
    used = {name for section in sections for name in field_names(section)}
    used |= {*_shown(own), *_ALSO_USED.split(), *REMARKS, "micro_batch_size", "seq_length"}
    used -= {"attention_dropout", "hidden_dropout", "init_method_std", "max_restarts"}
    used -= {*Z_LOSS_FLAGS, *EXPERT_TRAINING_FLAGS}
    # A decoding step has one position to share, and replicas take different numbers of them.
    used -= {"sequence_parallel", "zero_stage"} if decodes else {"cuda_graph_impl"}
    used -= {"seq_length"} if own is GenerateConfig else set()
    unused = [flag_name(name) for name in given if name not in {*used, *field_names(own)}]
    # The memory check may count on no more than this of a prompt.
    least = {"micro_batch_size": 1} | ({"seq_length": 1} if own is GenerateConfig else {})
    flags: dict[str, Any] = least | {name: value for name, value in given.items() if name in used}
    flags["pretrained_checkpoint"] = config.load
    flags["without_effect"] = *given.get("without_effect", ()), *unused, *config.unused_flags()
    return make_request(
        DecodingConfig if decodes else InferenceConfig, inherit(flags), environ
    ), config
