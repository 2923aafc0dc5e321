"""What the `args` in a checkpoint say of its run, in the terms of our settings.

They are the parsed flags of one of three forks, under the names that it keeps them by.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from megatron.config.batch import BatchConfig
from megatron.config.data import DataConfig
from megatron.config.errors import UserError
from megatron.config.experts import EXPERT_FLAGS, EXPERT_TRAINING_FLAGS
from megatron.config.flags.building import build_config, field_names
from megatron.config.model import ModelConfig
from megatron.config.optimizer import LearningRateConfig
from megatron.config.tokenizer import TokenizerConfig
from megatron.pretrained.foreign.pickles import StandIn, fields_of

Arguments = Mapping[str, Any]

_SAME_IN_MODEL = """
    num_layers hidden_size num_attention_heads ffn_hidden_size kv_channels group_query_attention
    num_query_groups max_position_embeddings rotary_base rotary_percent rotary_interleaved
    use_rope_scaling rope_scaling_factor glu_activation swiglu squared_relu openai_gelu
    layernorm_epsilon apply_layernorm_1p qk_layernorm embed_layernorm add_qkv_bias
    apply_residual_connection_post_layernorm untie_embeddings_and_output_weights attention_dropout
    hidden_dropout init_method_std make_vocab_size_divisible_by softmax_scale
    rotary_seq_len_interpolation_factor
""".split()  # noqa: SIM905
_OF_LATENTS = """
    multi_latent_attention q_lora_rank kv_lora_rank qk_head_dim qk_pos_emb_head_dim v_head_dim
    rope_type rotary_scaling_factor mscale mscale_all_dim
""".split()  # noqa: SIM905
_RENAMED = {
    "norm_epsilon": "layernorm_epsilon",
    "layernorm_zero_centered_gamma": "apply_layernorm_1p",
    "rope_theta": "rotary_base",
}
#: Under other positions, the first three are latent attention's.
_YARN = "rotary_scaling_factor", "mscale", "mscale_all_dim", "yarn_beta_fast", "yarn_beta_slow"
#: Options that change the model's maths and that we lack, with their values that ask for nothing.
_LACKING: dict[str, tuple[Any, ...]] = {
    "softmax_type": ("vanilla",),
    **dict.fromkeys(
        """
        mtp_num_layers is_hybrid_model hybrid_override_pattern qk_l2_norm
        quick_geglu glu_linear_offset activation_func_clamp_value use_mup
        attention_output_gate experimental_attention_variant attn_logit_softcapping
        heterogeneous_layers_config_path retro_add_retriever retro_project_dir
        decoder_seq_length enable_mhc_connections
        """.split(),  # noqa: SIM905
        (),
    ),
}
#: The same, for a model with experts.
_LACKING_IN_EXPERTS = """
    moe_apply_probs_on_input moe_latent_size moe_extended_tp moe_router_topk_limited_devices
    moe_mlp_glu_interleave_size moe_shared_expert_glu_interleave_size
""".split()  # noqa: SIM905
#: With the names under which newer versions copy them into a checkpoint.
_TOKENIZER_FILES = {
    "vocab_file": "vocab.json",
    "merge_file": "merges.txt",
    "tokenizer_model": "tokenizer.model",
    "tokenizer_name_or_path": "",
}
_POSITIONS = {1: "rotary", 2: "absolute", 3: "alibi"}
#: Their scheduler's state, which counts samples, by the flags that it stands for.
_SCHEDULER = {
    "max_lr": "lr",
    "min_lr": "min_lr",
    "decay_style": "lr_decay_style",
    "lr_decay_style": "lr_decay_style",
    "decay_steps": "lr_decay_samples",
    "lr_decay_steps": "lr_decay_samples",
    "warmup_steps": "lr_warmup_samples",
    "lr_warmup_steps": "lr_warmup_samples",
}


def plain_arguments(stored: Any) -> dict[str, Any]:
    """A stored Namespace as a dictionary, without what is unset. An enum becomes its value."""
    values = (
        (name, value.arguments[-1] if isinstance(value, StandIn) and value.arguments else value)
        for name, value in fields_of(stored).items()
    )
    return {name: value for name, value in values if value is not None}


def model_of(args: Arguments) -> ModelConfig:
    lacking = [name for name, idle in _LACKING.items() if args.get(name) and args[name] not in idle]
    if args.get("rope_type") == "yarn" and not args.get("multi_latent_attention"):
        lacking.append("rope_type")
    if lacking:
        raise UserError(f"it was trained with {', '.join(lacking)}, which we lack.")
    flags = _picked(args, *_SAME_IN_MODEL) | {
        ours: args[theirs] for theirs, ours in _RENAMED.items() if theirs in args
    }
    if "num_key_value_heads" in args:
        flags |= {"group_query_attention": True, "num_query_groups": args["num_key_value_heads"]}
    if args.get("normalization") == "rmsnorm":  # In deepspeedai's spelling, which ignores the flag.
        flags["apply_layernorm_1p"] = False
    if window := args.get("window_size"):
        flags["window_size"] = ",".join(map(str, window))
        flags |= {key: str(value) for key, value in _picked(args, "window_attn_skip_freq").items()}
    if args.get("no_rope_freq"):
        flags["no_rope_freq"] = str(args["no_rope_freq"])
    flags |= _experts_of(args)
    if args.get("multi_latent_attention"):
        flags |= _picked(args, *_OF_LATENTS) | {"add_qkv_bias": False}  # It ignores that one.
    if _positions(args) == "yarn":
        flags |= _yarn_of(args)
    flags |= {
        "position_embedding_type": _positions(args),
        "normalization": "RMSNorm"
        if "rms" in args.get("normalization", "").lower()
        else "LayerNorm",
        "disable_bias_linear": not args.get("add_bias_linear", True),
        "no_bias_gelu_fusion": not args.get("bias_gelu_fusion", True),
    }
    return build_config(ModelConfig, flags)


def _experts_of(args: Arguments) -> dict[str, Any]:
    """Megatron-Core's. deepspeedai's fork stores a list, and older forks have no top k."""
    count = args.get("num_experts", 0)
    if max(count if isinstance(count, list) else [count]) <= 1:
        return {}
    if isinstance(count, list) or "moe_router_topk" not in args:
        raise UserError(
            "its experts are DeepSpeed's or those of Megatron's old switch layer, and only "
            "Megatron-Core's can be read."
        )
    kinds = args.get("moe_router_load_balancing_type", [])
    lacking = [name for name in _LACKING_IN_EXPERTS if args.get(name)]
    lacking += [kind for kind in ("sinkhorn", "quantile_balancing") if kind in kinds]
    if lacking:
        raise UserError(f"it was trained with {', '.join(lacking)}, which we lack.")
    flags = _picked(args, *(name for name in EXPERT_FLAGS if name not in EXPERT_TRAINING_FLAGS))
    return flags | {"moe_layer_freq": str(args.get("moe_layer_freq", 1))}


def _yarn_of(args: Arguments) -> dict[str, Any]:
    """Before 0.20, each user's script set YaRN's values, and need not have stored them."""
    length, rounds = "yarn_original_max_position_embeddings", "yarn_correction_range_round_to_int"
    if length not in args or "yarn_rotary_scaling_factor" in args:
        raise UserError(f"it was trained with YaRN, and its {length} or its factor is uncertain.")
    return _picked(args, *_YARN) | {
        "rope_original_max_position_embeddings": args[length],
        f"no_{rounds}": not args.get(rounds, True),
    }


def batch_of(args: Arguments) -> BatchConfig:
    """Its batches. Under --train-samples, Megatron has filled in --train-iters itself."""
    length = "train_samples" if args.get("train_samples") else "train_iters"
    flags = _picked(args, length, "seq_length", "micro_batch_size", "global_batch_size")
    if steps := args.get("step_batch_size_schedule"):
        flags |= {"step_batch_size_schedule": (steps,), "global_batch_size": None}
    if ramp := args.get("rampup_batch_size"):
        flags["rampup_batch_size"] = tuple(map(int, ramp))
    return build_config(BatchConfig, flags).on(1)


def sample_target(args: Arguments) -> int:
    """The samples that its indexes were built for, which decides their order. 0 if unknown."""
    return args.get("train_samples") or args.get("train_iters", 0) * args.get(
        "global_batch_size", 0
    )


def learning_rate_of(args: Arguments, scheduler: Arguments) -> LearningRateConfig:
    """Its schedule. The scheduler's state decides, since it may have overruled the flags."""
    overruled = "lr_decay_iters", "lr_warmup_iters", "lr_warmup_fraction"
    flags = _picked(
        args, *(name for name in field_names(LearningRateConfig) if name not in overruled)
    )
    flags |= {ours: scheduler[theirs] for theirs, ours in _SCHEDULER.items() if theirs in scheduler}
    return build_config(LearningRateConfig, flags)


def training_data_of(
    args: Arguments, locate: Callable[[list[str]], list[str]]
) -> DataConfig | None:
    """Its training data, if they name it. `locate` gives today's place for each of its prefixes."""
    flags: dict[str, Any] = _picked(args, "dataloader_type")
    if groups := args.get("train_weighted_split_paths"):
        weights, ranges = (
            args[f"train_weighted_split_{each}"][0] for each in ("weights", "splits")
        )
        entries = (" ".join(each) for each in zip(weights, ranges, locate(groups[0]), strict=True))
        flags["train_weighted_split_paths"] = (f"train: {', '.join(entries)}",)
    elif name := next((n for n in ("train_data_path", "data_path") if args.get(n)), None):
        words = list(map(str, args[name]))
        has_weights = len(words) > 1 and words[0].replace(".", "").replace("e-", "").isdigit()
        prefixes = slice(1, None, 2) if has_weights else slice(None)
        words[prefixes] = locate(words[prefixes])
        flags |= {name: tuple(words)} | (_picked(args, "split") if name == "data_path" else {})
    else:
        return None
    return build_config(DataConfig, flags)


def tokenizer_of(args: Arguments, copies: Path) -> TokenizerConfig | None:
    """Its tokenizer, if that is one of ours and its files are among the `copies` or still there."""
    flags: dict[str, Any] = {}
    for name, stored in _picked(args, *_TOKENIZER_FILES).items():
        is_folder = "HuggingFace" in args.get("tokenizer_type", "")
        places = copies if is_folder else copies / _TOKENIZER_FILES[name], Path(stored)
        if (place := next((each for each in places if each.exists()), None)) is None:
            return None
        flags[name] = place if name.endswith("_file") else str(place)
    if not flags:
        return None
    try:
        return build_config(
            TokenizerConfig, flags | _picked(args, "tokenizer_type", "vocab_extra_ids")
        )
    except UserError:
        return None


def _positions(args: Arguments) -> Any:
    if args.get("use_rotary_position_embeddings"):
        return "rotary"
    if args.get("use_alibi_position_embeddings"):
        return "alibi"
    kind = args.get("position_embedding_type", "absolute")
    if "absolute" in str(kind) and not args.get("add_position_embedding", True):
        return "none"
    return _POSITIONS.get(kind, kind)


def _picked(args: Arguments, *names: str) -> dict[str, Any]:
    return {name: args[name] for name in names if name in args}
