"""Llama, and the families that differ from it in a few options."""

from megatron.pretrained.hf.family import Family
from megatron.pretrained.hf.rope import Rope
from megatron.pretrained.hf.settings import SIZES, UNTIED, Key, NoRope, QueryScalar, Windows
from megatron.pretrained.hf.tensors import Joined, Parts

_BIASES = Key("attention_bias", False, negated=True, also_read="mlp_bias", also_written="mlp_bias")

LLAMA = Family(
    name="Llama",
    model_type="llama",
    prefix="Llama",
    keys=SIZES
    | {
        "ffn_hidden_size": Key("intermediate_size"),
        "kv_channels": Key("head_dim", None),
        "num_query_groups": Key("num_key_value_heads", None),
        "max_position_embeddings": Key("max_position_embeddings", 2048),
        "nonlinearity": Key("hidden_act", "silu"),
        "layernorm_epsilon": Key("rms_norm_eps", 1e-6),
        "disable_bias_linear": _BIASES,
        "attention_dropout": Key("attention_dropout", 0.0),
        UNTIED: Key("tie_word_embeddings", False, negated=True),
    },
    settings=(Rope(),),
    implied={"position_embedding_type": "rotary", "normalization": "RMSNorm", "hidden_dropout": 0},
    is_gated=True,
    fixed={"partial_rotary_factor": 1.0},
    tensors={
        "embedding.words": "model.embed_tokens.weight",
        "head.norm": "model.norm",
        "head.words": "lm_head.weight",
    },
    block="model.layers",
    block_tensors={
        "attention_norm": "input_layernorm",
        "attention.qkv": Parts("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        "attention.output": "self_attn.o_proj",
        "mlp_norm": "post_attention_layernorm",
        "mlp.up": Parts("mlp.gate_proj", "mlp.up_proj"),
        "mlp.down": "mlp.down_proj",
    },
)

_NO_BIASES = {"disable_bias_linear": True}
_QK_NORMS = {"attention.q_norm": "self_attn.q_norm", "attention.k_norm": "self_attn.k_norm"}
_OUTPUT_NORMS = {
    "attention_output_norm": "post_attention_layernorm",
    "mlp_output_norm": "post_feedforward_layernorm",
}

MISTRAL = LLAMA.variant(
    name="Mistral",
    model_type="mistral",
    prefix="Mistral",
    defaults={"num_query_groups": 8, "max_position_embeddings": 131_072},
    settings=(Rope(), Windows(4096)),
    implied=_NO_BIASES,
)

QWEN2 = LLAMA.variant(
    name="Qwen2",
    model_type="qwen2",
    prefix="Qwen2",
    defaults={"num_query_groups": 32, "max_position_embeddings": 32_768},
    settings=(
        Rope(),
        Windows(4096, lambda c, layer: layer >= c.get("max_window_layers", 28), has_switch=True),
    ),
    implied=_NO_BIASES | {"add_qkv_bias": True},
)

QWEN3 = QWEN2.variant(
    name="Qwen3",
    model_type="qwen3",
    prefix="Qwen3",
    defaults={"kv_channels": 128},
    implied={"add_qkv_bias": False, "qk_layernorm": True},
    fixed={"attention_bias": False},
    block_tensors=_QK_NORMS,
)

SMOLLM3 = LLAMA.variant(
    name="SmolLM3",
    model_type="smollm3",
    prefix="SmolLM3",
    defaults={"num_query_groups": 4, "max_position_embeddings": 32_768, UNTIED: True},
    settings=(Rope(2e6), NoRope(), Windows(None, NoRope.skips, has_switch=True)),
)

GEMMA2 = LLAMA.variant(
    name="Gemma 2",
    model_type="gemma2",
    prefix="Gemma2",
    keys={
        # vLLM before March 2026 reads hidden_act too.
        "nonlinearity": Key("hidden_activation", "gelu_pytorch_tanh", also_written="hidden_act"),
        "attention_soft_cap": Key("attn_logit_softcapping", 50.0, nullable=True),
        "logit_soft_cap": Key("final_logit_softcapping", 30.0, nullable=True),
    },
    defaults={
        "kv_channels": 256,
        "num_query_groups": 4,
        "max_position_embeddings": 8192,
        UNTIED: True,
    },
    settings=(Rope(), QueryScalar(), Windows(4096, lambda c, layer: (layer + 1) % 2)),
    implied=_NO_BIASES
    | {"norm_position": "sandwich", "apply_layernorm_1p": True, "scale_embeddings": True},
    fixed={"attention_bias": False, "use_bidirectional_attention": False},
    block_tensors=_OUTPUT_NORMS | {"mlp_norm": "pre_feedforward_layernorm"},
)

GEMMA3 = GEMMA2.variant(
    name="Gemma 3",
    model_type="gemma3_text",
    prefix="Gemma3",
    classifier="Gemma3TextForSequenceClassification",
    defaults={"max_position_embeddings": 131_072, "logit_soft_cap": None},
    settings=(
        Windows(4096, lambda c, layer: (layer + 1) % c.get("sliding_window_pattern", 6)),
        Rope(1e6, window_base=Key("rope_local_base_freq", 10_000)),
        QueryScalar(),
    ),
    implied={"qk_layernorm": True, "attention_soft_cap": None},
    fixed={"attn_logit_softcapping": None},
    block_tensors=_QK_NORMS,
)

OLMO2 = LLAMA.variant(
    name="OLMo 2",
    model_type="olmo2",
    prefix="Olmo2",
    defaults={"layernorm_epsilon": 1e-5},
    implied=_NO_BIASES | {"norm_position": "reordered", "wide_qk_layernorm": True},
    fixed={"attention_bias": False},
    block_tensors=_QK_NORMS | _OUTPUT_NORMS,
)

OLMO3 = OLMO2.variant(
    name="OLMo 3",
    model_type="olmo3",
    prefix="Olmo3",
    settings=(
        Windows(4096, lambda c, layer: (layer + 1) % 4),
        Rope(5e5, window_base=Key("rope_theta", 5e5)),
    ),
)

PHI3 = LLAMA.variant(
    name="Phi-3",
    model_type="phi3",
    prefix="Phi3",
    keys={
        "rotary_percent": Key("partial_rotary_factor", 1.0),
        "hidden_dropout": Key("resid_pdrop", 0.0),
    },
    defaults={"max_position_embeddings": 4096, "layernorm_epsilon": 1e-5},
    settings=(Rope(only_longrope=True), Windows(None)),
    implied=_NO_BIASES,
    block_tensors={
        "attention.qkv": Joined("self_attn.qkv_proj"),
        "mlp.up": Joined("mlp.gate_up_proj"),
    },
)

FAMILIES = LLAMA, MISTRAL, QWEN2, QWEN3, SMOLLM3, GEMMA2, GEMMA3, OLMO2, OLMO3, PHI3
