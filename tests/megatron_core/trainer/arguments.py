"""Megatron-LM's flags, and the `args` that it derives from them and stores in each checkpoint."""

import argparse
import dataclasses
import json
import math
import signal

import torch
from megatron.core.enums import ModelType
from megatron.core.transformer import TransformerConfig

#: A type stands for a default of None.
_VALUES = {
    "num_layers": int,
    "hidden_size": int,
    "ffn_hidden_size": int,
    "num_attention_heads": int,
    "num_query_groups": 1,
    "kv_channels": int,
    "transformer_impl": "local",
    "normalization": "LayerNorm",
    "position_embedding_type": "learned_absolute",
    "max_position_embeddings": int,
    "rotary_base": 10000,
    "rotary_percent": 1.0,
    "rotary_seq_len_interpolation_factor": int,
    "no_rope_freq": int,
    "rotary_scaling_factor": 1.0,
    "yarn_original_max_position_embeddings": int,
    "yarn_beta_fast": 32.0,
    "yarn_beta_slow": 1.0,
    "mscale": 1.0,
    "mscale_all_dim": 0.0,
    "rope_type": str,
    "q_lora_rank": int,
    "kv_lora_rank": 32,
    "qk_head_dim": 128,
    "qk_pos_emb_head_dim": 64,
    "v_head_dim": 128,
    "num_experts": int,
    "moe_router_topk": 2,
    "moe_ffn_hidden_size": int,
    "moe_shared_expert_intermediate_size": int,
    "moe_router_score_function": "softmax",
    "moe_router_topk_scaling_factor": float,
    "moe_router_num_groups": int,
    "moe_router_group_topk": int,
    "moe_router_bias_update_rate": 1e-3,
    "moe_router_dtype": str,
    "moe_z_loss_coeff": float,
    "moe_token_dispatcher_type": "allgather",
    "expert_model_parallel_size": 1,
    "expert_tensor_parallel_size": int,
    "hidden_dropout": 0.1,
    "attention_dropout": 0.1,
    "init_method_std": 0.02,
    "seed": 1234,
    "tokenizer_type": "NullTokenizer",
    "vocab_size": int,
    "make_vocab_size_divisible_by": 128,
    "seq_length": int,
    "split": str,
    "data_cache_path": str,
    "micro_batch_size": int,
    "global_batch_size": int,
    "train_iters": int,
    "eval_iters": 100,
    "eval_interval": 1000,
    "lr": float,
    "min_lr": 0.0,
    "lr_decay_style": "linear",
    "lr_decay_iters": int,
    "lr_warmup_iters": 0,
    "lr_warmup_init": 0.0,
    "decoupled_lr": float,
    "decoupled_min_lr": float,
    "weight_decay": 0.01,
    "clip_grad": 1.0,
    "adam_beta1": 0.9,
    "adam_beta2": 0.999,
    "adam_eps": 1e-8,
    "initial_loss_scale": 2.0**32,
    "loss_scale_window": 1000.0,
    "hysteresis": 2,
    "tensor_model_parallel_size": 1,
    "pipeline_model_parallel_size": 1,
    "num_layers_per_virtual_pipeline_stage": int,
    "pipeline_model_parallel_layout": str,
    "cuda_graph_impl": "none",
    "ddp_bucket_size": int,
    "save": str,
}
_SWITCHES = """
    group_query_attention swiglu squared_relu rotary_interleaved add_qkv_bias qk_layernorm
    untie_embeddings_and_output_weights eod_mask_loss reset_position_ids reset_attention_mask
    bf16 fp16 accumulate_allreduce_grads_in_fp32 use_distributed_optimizer overlap_grad_reduce
    overlap_param_gather use_cpu_initialization cross_entropy_loss_fusion sequence_parallel
    multi_latent_attention moe_router_pre_softmax moe_router_enable_expert_bias moe_grouped_gemm
    moe_shared_expert_gate
"""
_NEGATIONS = {
    "--disable-bias-linear": "add_bias_linear",
    "--no-bias-gelu-fusion": "bias_gelu_fusion",
    "--no-bias-swiglu-fusion": "bias_swiglu_fusion",
    "--no-bias-dropout-fusion": "bias_dropout_fusion",
}
#: More of what real `args` hold, at values that no flag of this trainer changes.
_FIXED = {
    "model_type": ModelType.encoder_or_decoder,
    "use_legacy_models": False,
    "add_position_embedding": True,
    "use_rotary_position_embeddings": False,
    "use_rope_scaling": False,
    "rope_scaling_factor": 8.0,
    "openai_gelu": False,
    "optimizer": "adam",
    "loss_scale": None,
    "min_loss_scale": 1.0,
    "main_grads_dtype": torch.float32,
    "main_params_dtype": torch.float32,
    "exp_avg_dtype": torch.float32,
    "exp_avg_sq_dtype": torch.float32,
    "weight_decay_incr_style": "constant",
    "train_samples": None,
    "rampup_batch_size": None,
    "dataloader_type": "single",
    "mock_data": False,
    "vocab_file": None,
    "merge_file": None,
    "tokenizer_model": None,
    "exit_signal": signal.SIGTERM,
    "iteration": 0,
    "consumed_train_samples": 0,
    "skipped_train_samples": 0,
    "consumed_valid_samples": 0,
}
#: The fields of `TransformerConfig` that Megatron-LM keeps under other names, or not at all.
_NOT_IN_ARGS = ("gated_linear_unit", "bias_activation_fusion", "num_moe_experts", "pipeline_dtype")


def parse(words):
    """Megatron-LM's `args`, and apart from them the options that only this trainer has."""
    own = argparse.ArgumentParser(allow_abbrev=False)
    own.add_argument("--nproc", type=int, default=1)
    own.add_argument("--formats", nargs="*", default=[], help="of `checkpointing.FORMATS`")
    own.add_argument("--save-iteration", type=int)
    options, words = own.parse_known_args(words)
    args = _parser().parse_args(words)
    _derive(args, options.nproc)
    return args, options


def _parser():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    # Megatron-LM makes a flag of nearly every field.
    for field in dataclasses.fields(TransformerConfig):
        is_plain = field.default is not dataclasses.MISSING and not callable(field.default)
        if is_plain and field.name not in _NOT_IN_ARGS and not field.name.endswith("_func"):
            parser.set_defaults(**{field.name: field.default})
    parser.set_defaults(**_FIXED)
    for name, value in _VALUES.items():
        kind, default = (value, None) if callable(value) else (type(value), value)
        parser.add_argument(_flag(name), type=kind, default=default)
    for name in _SWITCHES.split():
        parser.add_argument(_flag(name), action="store_true", default=False)
    for flag, name in _NEGATIONS.items():
        parser.add_argument(flag, action="store_false", dest=name, default=True)
    parser.add_argument("--norm-epsilon", type=float, dest="layernorm_epsilon")
    parser.add_argument("--data-path", nargs="*")
    parser.add_argument("--moe-layer-freq", type=json.loads, default=1)
    parser.add_argument("--moe-router-load-balancing-type", nargs="+", default=["aux_loss"])
    parser.add_argument("--moe-aux-loss-coeff", nargs="+", type=float, default=[0.0])
    return parser


def _flag(name):
    return "--" + name.replace("_", "-")


def _derive(args, world_size):
    tp, pp = args.tensor_model_parallel_size, args.pipeline_model_parallel_size
    args.world_size, args.data_parallel_size = world_size, world_size // (tp * pp)
    stages = (args.pipeline_model_parallel_layout or "").count("|") + 1
    if layers := args.num_layers_per_virtual_pipeline_stage:
        stages = args.num_layers // layers
    if stages > pp:
        args.virtual_pipeline_model_parallel_size, args.overlap_p2p_comm = stages // pp, True
    args.params_dtype = torch.bfloat16 if args.bf16 else torch.half if args.fp16 else torch.float
    args.accumulate_allreduce_grads_in_fp32 |= args.bf16
    args.add_qkv_bias |= args.add_bias_linear
    args.bias_gelu_fusion &= args.add_bias_linear and not args.squared_relu
    args.ffn_hidden_size = args.ffn_hidden_size or 4 * args.hidden_size
    args.kv_channels = args.kv_channels or args.hidden_size // args.num_attention_heads
    args.expert_tensor_parallel_size = args.expert_tensor_parallel_size or tp
    if args.num_experts:
        args.moe_ffn_hidden_size = args.moe_ffn_hidden_size or args.ffn_hidden_size
    if len(args.moe_router_load_balancing_type) == 1:
        (args.moe_router_load_balancing_type,) = args.moe_router_load_balancing_type
        (args.moe_aux_loss_coeff,) = args.moe_aux_loss_coeff
    args.encoder_num_layers, args.encoder_seq_length = args.num_layers, args.seq_length
    multiple = args.make_vocab_size_divisible_by * tp
    args.padded_vocab_size = math.ceil(args.vocab_size / multiple) * multiple
    args.lr_decay_iters = args.lr_decay_iters or args.train_iters
    args.start_weight_decay = args.end_weight_decay = args.weight_decay
