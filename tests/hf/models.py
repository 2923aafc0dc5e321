"""Small random models of transformers, in the sizes of the rig."""

import copy
import functools
import os
import tempfile
from pathlib import Path

import torch


class _Transformers:
    """Imported on first use, since each rank imports the test module that its work is from."""

    def __getattr__(self, name):
        if name.startswith("_"):  # pytest is looking for tests
            raise AttributeError(name)
        import transformers

        transformers.logging.disable_progress_bar()
        return getattr(transformers, name)


transformers = _Transformers()

#: Its other kinds of attention drop Gemma 2's soft cap.
EAGER = {"attn_implementation": "eager"}
_SIZES = {"num_hidden_layers": 4, "hidden_size": 32, "num_attention_heads": 4}
_LLAMA = _SIZES | {"intermediate_size": 48, "num_key_value_heads": 2, "max_position_embeddings": 16}
_NEOX = _SIZES | {"intermediate_size": 64, "max_position_embeddings": 16}
_OPT = _SIZES | {"ffn_dim": 64, "max_position_embeddings": 16, "word_embed_proj_dim": 32}
_LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500_000.0,
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
_WINDOW = _LLAMA | {"sliding_window": 5}
_MIXED = _WINDOW | {"layer_types": ["sliding_attention", "full_attention"] * 2}
_GEMMA = _MIXED | {"head_dim": 16, "query_pre_attn_scalar": 12}
_ORIGINAL = {"original_max_position_embeddings": 8}
_YARN = {"rope_type": "yarn", "factor": 2.0, "rope_theta": 20.0, **_ORIGINAL}
_LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0, 1.2, 1.5, 2.0],
    "long_factor": [1.1, 3.0, 9.0, 20.0],
    **_ORIGINAL,
}
FAMILIES = {
    "gpt2": ("gpt2", _SIZES | {"n_positions": 16}),
    "gpt_neox": ("gpt_neox", _NEOX),
    "opt": ("opt", _OPT),
    "bloom": ("bloom", _SIZES),
    "llama": ("llama", _LLAMA),
    "opt-350m": ("opt", _OPT | {"word_embed_proj_dim": 24, "do_layer_norm_before": False}),
    "mistral": ("mistral", _WINDOW),
    "qwen2": ("qwen2", _WINDOW | {"use_sliding_window": True, "max_window_layers": 1}),
    "qwen3": ("qwen3", _LLAMA | {"head_dim": 16, "rope_parameters": _YARN}),
    "smollm3": ("smollm3", _LLAMA | {"no_rope_layer_interval": 2}),
    "gemma2": ("gemma2", _GEMMA | {"attn_logit_softcapping": 0.7, "final_logit_softcapping": 2.0}),
    "gemma3": ("gemma3_text", _GEMMA | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    "olmo2": ("olmo2", _LLAMA),
    "olmo3": ("olmo3", _MIXED | {"rope_scaling": _YARN}),
    "phi3": ("phi3", _WINDOW | _ORIGINAL | {"rope_parameters": _LONGROPE}),
}
_MOE = _LLAMA | {"num_experts_per_tok": 2}
_QWEN_MOE = _MOE | {"num_experts": 4, "moe_intermediate_size": 16}
_DEEPSEEK = _MOE | {"num_key_value_heads": 4, "q_lora_rank": 12, "kv_lora_rank": 10}
_DEEPSEEK |= {"qk_nope_head_dim": 6, "qk_rope_head_dim": 8, "v_head_dim": 10, "rms_norm_eps": 0.1}
_DEEPSEEK |= {"n_routed_experts": 12, "moe_intermediate_size": 8, "n_shared_experts": 2}
_DEEPSEEK |= {"num_experts_per_tok": 4, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 1}
MIXTURES = {
    "mixtral": ("mixtral", _MOE | {"num_local_experts": 4, "sliding_window": 5}),
    "qwen2_moe": ("qwen2_moe", _QWEN_MOE | {"shared_expert_intermediate_size": 24}),
    "qwen3_moe": ("qwen3_moe", _QWEN_MOE | {"norm_topk_prob": True, "decoder_sparse_step": 2}),
    "olmoe": ("olmoe", _MOE | {"num_experts": 6, "num_experts_per_tok": 3}),
    "deepseek_v3": (
        "deepseek_v3",
        _DEEPSEEK | {"rope_parameters": _YARN | {"mscale": 1.4, "mscale_all_dim": 0.7}},
    ),
}
DENSE = list(FAMILIES)
FAMILIES |= MIXTURES
_CHANGES = [
    ("gpt2", {"activation_function": "gelu", "n_inner": 40, "layer_norm_epsilon": 0.1}),
    ("gpt2", {"activation_function": "relu", "tie_word_embeddings": False}),
    ("gpt_neox", {"use_parallel_residual": False, "hidden_act": "gelu_new"}),
    ("gpt_neox", {"rotary_pct": 0.5, "rotary_emb_base": 50, "layer_norm_eps": 0.1}),
    ("opt", {"enable_bias": False, "activation_function": "silu"}),
    ("bloom", {"apply_residual_connection_post_layernorm": True}),
    ("llama", {"rope_theta": 50.0, "num_key_value_heads": 1, "rms_norm_eps": 0.1}),
    ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 16, "hidden_act": "gelu"}),
    ("llama", {"rope_parameters": _LLAMA3, "tie_word_embeddings": True}),
    ("opt-350m", {"word_embed_proj_dim": 32}),
    ("opt-350m", {"do_layer_norm_before": True}),
    ("mistral", {"sliding_window": None}),
    ("smollm3", {"no_rope_layers": [0, 1, 1, 0], "use_sliding_window": True, "sliding_window": 3}),
    ("gemma2", {"attn_logit_softcapping": None, "final_logit_softcapping": None}),
    ("phi3", {"head_dim": 8, "partial_rotary_factor": 0.5, "rope_parameters": None}),
    ("qwen2_moe", {"qkv_bias": False, "use_sliding_window": True, "sliding_window": 3}),
    (
        "qwen3_moe",
        {"mlp_only_layers": [1], "decoder_sparse_step": 1, "use_sliding_window": True}
        | {"sliding_window": 3, "head_dim": 16},
    ),
    ("olmoe", {"num_experts_per_tok": 1}),
    ("deepseek_v3", {"q_lora_rank": None, "rope_parameters": None, "n_group": 1, "topk_group": 1}),
    ("deepseek_v3", {"first_k_dense_replace": 4, "v_head_dim": 16}),
]
VARIANTS = {
    f"{kind}: {' '.join(change)}": (FAMILIES[kind][0], FAMILIES[kind][1] | change)
    for kind, change in _CHANGES
}


def random_model(name, **changes):
    """Large weights, and biases and gains that are not 0 and 1, so that no mistake hides."""
    kind, settings = (FAMILIES | VARIANTS)[name]
    tokens = {"vocab_size": 101, "bos_token_id": 100, "eos_token_id": 100, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(settings | tokens | changes))
    model, generator = (
        transformers.AutoModelForCausalLM.from_config(config, **EAGER),
        torch.Generator(),
    )
    with torch.no_grad():
        for weight in model.parameters():
            is_gain = weight.ndim == 1 and bool((weight == 1).all())
            weight.normal_(float(is_gain), 0.15, generator=generator)
        for name, buffer in model.named_buffers():
            if name.endswith("e_score_correction_bias"):
                buffer.normal_(0, 0.1, generator=generator)
    return model.eval()


@functools.cache
def saved(name):
    folder = Path(tempfile.mkdtemp(dir=os.environ["XDG_CACHE_HOME"]))
    random_model(name).save_pretrained(folder)
    return folder


def load(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, dtype=torch.float32, **EAGER
    )
    assert not any(report.values()), report
    return model.eval()
