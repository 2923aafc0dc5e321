"""The mixtures of experts. In a name, `*` stands for an expert's number."""

from megatron.pretrained.hf.families.modern import LLAMA, MISTRAL, QWEN2, QWEN3
from megatron.pretrained.hf.mixtures import DeepSeekExperts, QwenLayers, SoftmaxExperts
from megatron.pretrained.hf.rope import Rope
from megatron.pretrained.hf.settings import Constants, Key, Windows
from megatron.pretrained.hf.tensors import Form, Parts


def _mlp(ours: str, theirs: str) -> dict[str, Form | str]:
    return {
        f"mlp.{ours}.up": Parts(f"mlp.{theirs}.gate_proj", f"mlp.{theirs}.up_proj"),
        f"mlp.{ours}.down": f"mlp.{theirs}.down_proj",
    }


def _count(default: int) -> Key:
    """transformers 5 writes the second name in Qwen3-MoE."""
    return Key("num_experts", default, also_read="num_local_experts")


_ROUTED = {"mlp.router": "mlp.gate"} | _mlp("experts", "experts.*")

MIXTRAL = MISTRAL.variant(
    name="Mixtral",
    model_type="mixtral",
    prefix="Mixtral",
    defaults={"layernorm_epsilon": 1e-5},
    settings=(
        Rope(1e6),
        Windows(None),
        SoftmaxExperts(Key("num_local_experts", 8, also_read="num_experts"), 2, has_switch=False),
    ),
    fixed={"router_jitter_noise": 0},
    block_tensors={
        "mlp.router": "block_sparse_moe.gate",
        "mlp.experts.up": Parts("block_sparse_moe.experts.*.w1", "block_sparse_moe.experts.*.w3"),
        "mlp.experts.down": "block_sparse_moe.experts.*.w2",
    },
)

QWEN2_MOE = QWEN2.variant(
    name="Qwen2-MoE",
    model_type="qwen2_moe",
    prefix="Qwen2Moe",
    keys={
        "add_qkv_bias": Key("qkv_bias", True),
        "moe_shared_expert_intermediate_size": Key("shared_expert_intermediate_size", 5632),
    },
    defaults={"num_query_groups": 16},
    settings=(
        Rope(),
        Windows(4096, lambda c, n: n % 2 == 0 and n < c.get("max_window_layers", 28), True),
        SoftmaxExperts(Key("num_experts", 60), 4),
        QwenLayers(1408),
    ),
    implied={"moe_shared_expert_gate": True},
    block_tensors=_ROUTED
    | _mlp("shared", "shared_expert")
    | {"mlp.shared_gate": "mlp.shared_expert_gate.weight"},
)

QWEN3_MOE = QWEN3.variant(
    name="Qwen3-MoE",
    model_type="qwen3_moe",
    prefix="Qwen3Moe",
    defaults={"num_query_groups": 4, "kv_channels": None},
    settings=(
        Rope(),
        Windows(4096, has_switch=True),
        SoftmaxExperts(_count(128), 8),
        QwenLayers(768),
    ),
    block_tensors=_ROUTED,
)

OLMOE = LLAMA.variant(
    name="OLMoE",
    model_type="olmoe",
    prefix="Olmoe",
    defaults={"max_position_embeddings": 4096, "layernorm_epsilon": 1e-5},
    settings=(Rope(), SoftmaxExperts(_count(64), 8)),
    implied={"disable_bias_linear": True, "wide_qk_layernorm": True, "kv_channels": None},
    fixed={"attention_bias": False, "clip_qkv": None},
    block_tensors=_ROUTED
    | {"attention.q_norm": "self_attn.q_norm", "attention.k_norm": "self_attn.k_norm"},
)

#: transformers assumes these, where DeepSeek's own code and vLLM read them.
_DEEPSEEK_ROUTING = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}

DEEPSEEK_V3 = LLAMA.variant(
    name="DeepSeek-V3",
    model_type="deepseek_v3",
    prefix="DeepseekV3",
    keys={
        "q_lora_rank": Key("q_lora_rank", 1536, nullable=True),
        "kv_lora_rank": Key("kv_lora_rank", 512),
        "qk_head_dim": Key("qk_nope_head_dim", 128),
        "qk_pos_emb_head_dim": Key("qk_rope_head_dim", 64),
        "v_head_dim": Key("v_head_dim", 128),
    },
    defaults={"max_position_embeddings": 4096},
    settings=(
        Rope(),
        DeepSeekExperts(),
        Constants(_DEEPSEEK_ROUTING | {"num_nextn_predict_layers": 0}),
    ),
    implied={
        "multi_latent_attention": True,
        "qk_layernorm": True,
        "latent_norm_epsilon": 1e-6,
        "disable_bias_linear": True,
        "kv_channels": None,
    },
    fixed={"attention_bias": False, **_DEEPSEEK_ROUTING},
    extra_layers=Key("num_nextn_predict_layers", 1),
    block_tensors=_ROUTED
    | _mlp("shared", "shared_experts")
    | {
        "mlp.router.expert_bias": "mlp.gate.e_score_correction_bias",
        "attention.q_down": "self_attn.q_a_proj",
        "attention.q_latent_norm": "self_attn.q_a_layernorm",
        "attention.q_up": lambda model: (
            f"self_attn.{'q_b_proj' if model.q_lora_rank else 'q_proj'}"
        ),
        "attention.kv_down": "self_attn.kv_a_proj_with_mqa",
        "attention.kv_latent_norm": "self_attn.kv_a_layernorm",
        "attention.kv_up": "self_attn.kv_b_proj",
    },
)

FAMILIES = MIXTRAL, QWEN2_MOE, QWEN3_MOE, OLMOE, DEEPSEEK_V3
