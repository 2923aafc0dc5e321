"""The families from before Llama."""

from megatron.pretrained.hf.family import Family
from megatron.pretrained.hf.rope import Rope
from megatron.pretrained.hf.settings import SIZES, UNTIED, Key
from megatron.pretrained.hf.tensors import Joined, Parts, Transposed

GPT2 = Family(
    name="GPT-2",
    model_type="gpt2",
    prefix="GPT2",
    language_model="GPT2LMHeadModel",
    keys={
        "num_layers": Key("n_layer"),
        "hidden_size": Key("n_embd"),
        "num_attention_heads": Key("n_head", also_read="num_attention_heads"),
        "ffn_hidden_size": Key("n_inner", None),
        "max_position_embeddings": Key("n_positions", 1024, also_written="n_ctx"),
        "nonlinearity": Key("activation_function", "gelu_new"),
        "layernorm_epsilon": Key("layer_norm_epsilon", 1e-5),
        "attention_dropout": Key("attn_pdrop", 0.1),
        "hidden_dropout": Key("resid_pdrop", 0.1, also_written="embd_pdrop"),
        UNTIED: Key("tie_word_embeddings", True, negated=True),
    },
    fixed={
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "add_cross_attention": False,
    },
    tensors={
        "embedding.words": "transformer.wte.weight",
        "embedding.positions": "transformer.wpe.weight",
        "head.norm": "transformer.ln_f",
        "head.words": "lm_head.weight",
    },
    block="transformer.h",
    block_tensors={
        "attention_norm": "ln_1",
        "attention.qkv": Transposed(Joined("attn.c_attn")),
        "attention.output": Transposed("attn.c_proj"),
        "mlp_norm": "ln_2",
        "mlp.up": Transposed("mlp.c_fc"),
        "mlp.down": Transposed("mlp.c_proj"),
    },
)

GPT_NEOX = Family(
    name="GPT-NeoX",
    model_type="gpt_neox",
    prefix="GPTNeoX",
    keys=SIZES
    | {
        "ffn_hidden_size": Key("intermediate_size"),
        "max_position_embeddings": Key("max_position_embeddings", 2048),
        "rotary_percent": Key("rotary_pct", 0.25, also_read="partial_rotary_factor"),
        "parallel_residual": Key("use_parallel_residual", True),
        "nonlinearity": Key("hidden_act", "gelu"),
        "layernorm_epsilon": Key("layer_norm_eps", 1e-5),
        "attention_dropout": Key("attention_dropout", 0.0),
        "hidden_dropout": Key("hidden_dropout", 0.0),
        UNTIED: Key("tie_word_embeddings", False, negated=True),
    },
    settings=(Rope(key="rotary_emb_base"),),
    implied={"position_embedding_type": "rotary"},
    fixed={"attention_bias": True},
    tensors={
        "embedding.words": "gpt_neox.embed_in.weight",
        "head.norm": "gpt_neox.final_layer_norm",
        "head.words": "embed_out.weight",
    },
    block="gpt_neox.layers",
    block_tensors={
        "attention_norm": "input_layernorm",
        "attention.qkv": "attention.query_key_value",
        "attention.output": "attention.dense",
        "mlp_norm": "post_attention_layernorm",
        "mlp.up": "mlp.dense_h_to_4h",
        "mlp.down": "mlp.dense_4h_to_h",
    },
)

OPT = Family(
    name="OPT",
    model_type="opt",
    prefix="OPT",
    keys=SIZES
    | {
        "embedding_size": Key("word_embed_proj_dim", None),
        "norm_position": Key("do_layer_norm_before", True, meanings=("post", "pre")),
        "ffn_hidden_size": Key("ffn_dim"),
        "max_position_embeddings": Key("max_position_embeddings", 2048),
        "nonlinearity": Key("activation_function", "relu"),
        "disable_bias_linear": Key("enable_bias", True, negated=True),
        "attention_dropout": Key("attention_dropout", 0.0),
        "hidden_dropout": Key("dropout", 0.1),
        UNTIED: Key("tie_word_embeddings", True, negated=True),
    },
    implied={"position_offset": 2},
    fixed={
        "layerdrop": 0.0,
        "_remove_final_layer_norm": False,
        "layer_norm_elementwise_affine": True,
    },
    tensors={
        "embedding.words": "model.decoder.embed_tokens.weight",
        "embedding.positions": "model.decoder.embed_positions.weight",
        "embedding.projection": "model.decoder.project_in.weight",
        "head.norm": "model.decoder.final_layer_norm",
        "head.projection": "model.decoder.project_out.weight",
        "head.words": "lm_head.weight",
    },
    block="model.decoder.layers",
    block_tensors={
        "attention_norm": "self_attn_layer_norm",
        "attention.qkv": Parts("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        "attention.output": "self_attn.out_proj",
        "mlp_norm": "final_layer_norm",
        "mlp.up": "fc1",
        "mlp.down": "fc2",
    },
)

BLOOM = Family(
    name="BLOOM",
    model_type="bloom",
    prefix="Bloom",
    keys={
        "num_layers": Key("n_layer", also_read="num_hidden_layers"),
        "hidden_size": Key("hidden_size", also_read="n_embed"),
        "num_attention_heads": Key("n_head", also_read="num_attention_heads"),
        "apply_residual_connection_post_layernorm": Key(
            "apply_residual_connection_post_layernorm", False
        ),
        "attention_dropout": Key("attention_dropout", 0.0),
        "hidden_dropout": Key("hidden_dropout", 0.0),
        UNTIED: Key("tie_word_embeddings", True, negated=True),
    },
    implied={"position_embedding_type": "alibi", "embed_layernorm": True},
    # As in Megatron, the norm of our embeddings has this epsilon whatever the others have.
    fixed={"layer_norm_epsilon": 1e-5},
    tensors={
        "embedding.words": "transformer.word_embeddings.weight",
        "embedding.norm": "transformer.word_embeddings_layernorm",
        "head.norm": "transformer.ln_f",
        "head.words": "lm_head.weight",
    },
    block="transformer.h",
    block_tensors={
        "attention_norm": "input_layernorm",
        "attention.qkv": "self_attention.query_key_value",
        "attention.output": "self_attention.dense",
        "mlp_norm": "post_attention_layernorm",
        "mlp.up": "mlp.dense_h_to_4h",
        "mlp.down": "mlp.dense_4h_to_h",
    },
)

FAMILIES = GPT2, GPT_NEOX, OPT, BLOOM
