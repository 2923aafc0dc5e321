"""Small random models of transformers, in the sizes of the rig."""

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
FAMILIES = {
    "gpt2": ("gpt2", _SIZES | {"n_positions": 16}),
    "gpt_neox": ("gpt_neox", _NEOX),
    "opt": ("opt", _OPT),
    "bloom": ("bloom", _SIZES),
    "llama": ("llama", _LLAMA),
}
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
]
VARIANTS = {
    f"{kind}: {' '.join(change)}": (kind, FAMILIES[kind][1] | change) for kind, change in _CHANGES
}


def random_model(name, **changes):
    """Large weights, and biases and gains that are not 0 and 1, so that no mistake hides."""
    kind, settings = (FAMILIES | VARIANTS)[name]
    tokens = {"vocab_size": 101, "bos_token_id": 100, "eos_token_id": 100, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(kind, **settings | tokens | changes)
    model, generator = transformers.AutoModelForCausalLM.from_config(config), torch.Generator()
    with torch.no_grad():
        for weight in model.parameters():
            is_gain = weight.ndim == 1 and bool((weight == 1).all())
            weight.normal_(float(is_gain), 0.15, generator=generator)
    return model.eval()


@functools.cache
def saved(name):
    folder = Path(tempfile.mkdtemp(dir=os.environ["XDG_CACHE_HOME"]))
    random_model(name).save_pretrained(folder)
    return folder


def load(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, dtype=torch.float32
    )
    assert not any(report.values()), report
    return model.eval()
