"""Megatron's names for GPT's weights, in all its versions, and how it lays out their rows."""

import re

import torch
from torch import Tensor

from megatron.config.model import ModelConfig

WORDS, HEAD = "embedding.words", "head.words"

_OUTSIDE_BLOCKS = {
    r"word_embeddings\.weight": WORDS,
    r"word_embeddings\.norm\.(weight|bias)": r"embedding.norm.\1",
    r"position_embeddings\.weight": "embedding.positions",
    r"final_(?:layer)?norm\.(weight|bias)": r"head.norm.\1",
    r"(?:output_layer|lm_head|word_embeddings_for_head)\.weight": HEAD,
}
#: In the order of a block's parameters, without Transformer Engine.
BLOCK = {
    "attention_norm": r"input_(layer)?norm|self_attention\.(linear|layernorm)_qkv\.layer_norm",
    "attention.output": r"(self_)?attention\.(dense|(linear_)?proj)",
    "attention.qkv": r"(self_)?attention\.(query_key_value|(linear|layernorm)_qkv)",
    "attention.q_norm": r"self_attention\.q_layernorm",
    "attention.k_norm": r"self_attention\.k_layernorm",
    "mlp_norm": r"(post_attention|pre_mlp)_(layer)?norm"
    r"|(mlp\.linear_fc1|layernorm_mlp)\.layer_norm",
    "mlp.up": r"mlp\.(dense_h_to_4h|linear_fc1)|layernorm_mlp\.fc1",
    "mlp.down": r"mlp\.(dense_4h_to_h|linear_fc2)|layernorm_mlp\.fc2",
}
#: Stored among the weights, but not trained.
_BUFFERS = re.compile(r"_extra_state|inv_freq")


def our_name(theirs: str, first_block: int = 0) -> str | None:
    """Our name for a stored tensor: None for a buffer, and theirs again if we have no such weight.

    `first_block` is the number of the block that their file calls `layers.0`.
    """
    if _BUFFERS.search(theirs):
        return None
    if block := re.search(r"(?:^|\.)layers\.(\d+)\.(.*)[._](weight|bias)$", theirs):
        part = next((ours for ours, each in BLOCK.items() if re.fullmatch(each, block[2])), None)
        return f"blocks.{first_block + int(block[1])}.{part}.{block[3]}" if part else theirs
    for pattern, ours in _OUTSIDE_BLOCKS.items():
        if match := re.search(rf"(?:^|\.){pattern}$", theirs):
            return match.expand(ours)
    return theirs


def block_of(name: str) -> int | None:
    return int(name.split(".")[1]) if name.startswith("blocks.") else None


def shard_dim(name: str) -> int | None:
    """The dimension of a weight that TP splits, if any."""
    if name in (WORDS, HEAD) or re.search(r"\.(qkv|up)\.", name):
        return 0
    return 1 if name.endswith((".output.weight", ".down.weight")) else None


def glu_rows(model: ModelConfig, shards: int, *, gate_first: bool) -> Tensor:
    """Their row for each of ours. Each of their shards has two halves, where ours alternate."""
    halves = torch.arange(2 * model.ffn_size).view(shards, 2, -1)
    return (halves if gate_first else halves.flip(1)).mT.flatten()


def old_qkv_rows(model: ModelConfig, shards: int, version: float) -> Tensor:
    """Their row for each of ours, before version 2 of their checkpoints."""
    rows = torch.arange(3 * model.num_attention_heads * model.head_size)
    if version >= 1:
        return rows.view(-1, model.head_size, 3).mT.flatten()
    return rows.view(shards, 3, -1, model.head_size).transpose(1, 2).flatten()
