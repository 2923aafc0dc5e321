"""The language model inside a multimodal one. Gemma 3 is published only so from 4B up."""

import re
from collections.abc import Mapping

from megatron.data.files import JSON
from megatron.pretrained.foreign.lazy import Lazy
from megatron.pretrained.hf.generation_config import TOKEN_KEYS

#: By the whole model's type: what transformers assumes where `text_config` is silent.
TEXT_DEFAULTS = {
    "gemma3": {"model_type": "gemma3_text", "vocab_size": 262_208, "num_attention_heads": 8}
}
_VISION = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.")


def text_config(config: Mapping[str, JSON]) -> dict[str, JSON]:
    shared = *TOKEN_KEYS, "tie_word_embeddings", "quantization_config"
    outer = {key: config[key] for key in shared if key in config}
    return TEXT_DEFAULTS[config["model_type"]] | config["text_config"] | outer


def text_tensors(tensors: Mapping[str, Lazy]) -> dict[str, Lazy]:
    """Under the names that they have in a model for text alone."""
    return {
        name.replace("language_model.", "", 1): tensor
        for name, tensor in tensors.items()
        if not _VISION.match(name)
    }
