"""Megatron's names for GPT's weights, in all its versions, and how it lays out their rows."""

import re

import torch
from torch import Tensor

from megatron.config.model import ModelConfig

WORDS, HEAD = "embedding.words", "head.words"
LATENT = "blocks.0.attention.kv_down.weight"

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
    "attention.q_down": r"self_attention\.linear_q_down_proj",
    "attention.q_up": r"self_attention\.linear_q(_up)?_proj",
    "attention.kv_down": r"self_attention\.linear_kv_down_proj",
    "attention.kv_up": r"self_attention\.linear_kv_up_proj",
    "attention.q_latent_norm": r"self_attention\.linear_q_up_proj\.layer_norm",
    "attention.kv_latent_norm": r"self_attention\.(kv_layernorm|linear_kv_up_proj\.layer_norm)",
    "attention.q_norm": r"self_attention\.q_layernorm",
    "attention.k_norm": r"self_attention\.k_layernorm",
    "mlp_norm": r"(post_attention|pre_mlp)_(layer)?norm"
    r"|(mlp\.linear_fc1|layernorm_mlp)\.layer_norm",
    "mlp.up": r"mlp\.(dense_h_to_4h|linear_fc1)|layernorm_mlp\.fc1",
    "mlp.down": r"mlp\.(dense_4h_to_h|linear_fc2)|layernorm_mlp\.fc2",
    "mlp.router": r"mlp\.router",
    "mlp.shared.up": r"mlp\.shared_experts\.linear_fc1",
    "mlp.shared.down": r"mlp\.shared_experts\.linear_fc2",
}
#: A block's other tensors. The last two hold all of a rank's experts, each transposed.
_WHOLE_NAMES = {
    "mlp.router.expert_bias": "mlp.router.expert_bias",
    "mlp.shared_experts.gate_weight": "mlp.shared_gate",
    "mlp.experts.weight1": "mlp.experts.up.weight",
    "mlp.experts.weight2": "mlp.experts.down.weight",
}
#: Sequential experts have their number first, and Transformer Engine's grouped ones last.
_EXPERT = re.compile(
    r"mlp\.experts\.(?:local_experts\.(\d+)\.)?linear_fc([12])\.(weight|bias)(\d*)"
)
#: Stored among the weights, but of no use here.
_IGNORED = re.compile(r"_extra_state|inv_freq|local_tokens_per_expert")


def our_name(theirs: str, first_block: int = 0, first_expert: int = 0) -> str | None:
    """Our name for a stored tensor: None if it is of no use, and theirs if we have no such weight.

    `first_block` and `first_expert` are the numbers of those that their file calls 0.
    """
    if _IGNORED.search(theirs):
        return None
    if block := re.search(r"(?:^|\.)layers\.(\d+)\.(.*)", theirs):
        inner = _in_block(block[2], first_expert)
        return f"blocks.{first_block + int(block[1])}.{inner}" if inner else theirs
    for pattern, ours in _OUTSIDE_BLOCKS.items():
        if match := re.search(rf"(?:^|\.){pattern}$", theirs):
            return match.expand(ours)
    return theirs


def _in_block(theirs: str, first_expert: int) -> str | None:
    if (expert := _EXPERT.fullmatch(theirs)) and (number := expert[1] or expert[4]):
        linear = "up" if expert[2] == "1" else "down"
        return f"mlp.experts.{first_expert + int(number)}.{linear}.{expert[3]}"
    if theirs in _WHOLE_NAMES or not (match := re.fullmatch(r"(.*)[._](weight|bias)", theirs)):
        return _WHOLE_NAMES.get(theirs)
    part = next((ours for ours, each in BLOCK.items() if re.fullmatch(each, match[1])), None)
    return part and f"{part}.{match[2]}"


def block_of(name: str) -> int | None:
    return int(name.split(".")[1]) if name.startswith("blocks.") else None


def is_of_experts(name: str) -> bool:
    return ".mlp.experts." in name


def is_buffer(name: str) -> bool:
    return name.endswith(".expert_bias")


def of_expert(name: str, number: int) -> str:
    """The name of one expert's part of a weight of ours. They store each expert apart."""
    return name.replace(".experts.", f".experts.{number}.")


def split_expert(name: str) -> tuple[str, int | None]:
    """The reverse of `of_expert`. Another name comes back as it is."""
    match = re.fullmatch(r"(.*\.mlp\.experts)\.(\d+)(\..*)", name)
    return (match[1] + match[3], int(match[2])) if match else (name, None)


def shard_dim(name: str) -> int | None:
    """The dimension of a weight that TP always splits, if any."""
    if name in (WORDS, HEAD) or re.search(r"\.(qkv|up|q_up|kv_up)\.", name):
        return 0
    return 1 if name.endswith((".output.weight", ".down.weight")) else None


def glu_rows(rows: int, shards: int, *, gate_first: bool) -> Tensor:
    """Their row for each of ours. Each of their shards has two halves, where ours alternate."""
    halves = torch.arange(rows).view(shards, 2, -1)
    return (halves if gate_first else halves.flip(1)).mT.flatten()


def old_qkv_rows(model: ModelConfig, shards: int, version: float) -> Tensor:
    """Their row for each of ours, before version 2 of their checkpoints."""
    rows = torch.arange(3 * model.num_attention_heads * model.head_size)
    if version >= 1:
        return rows.view(-1, model.head_size, 3).mT.flatten()
    return rows.view(shards, 3, -1, model.head_size).transpose(1, 2).flatten()
