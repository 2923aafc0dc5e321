"""The entries of config.json that describe experts and their routing."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from megatron.config.errors import UserError
from megatron.config.model import ModelConfig
from megatron.config.patterns import spelt_expert_layers
from megatron.pretrained.hf.settings import Entries, Key

TOP_K, _WIDTH, _NORMALIZED = "num_experts_per_tok", "moe_intermediate_size", "norm_topk_prob"


class SoftmaxExperts(NamedTuple):
    """Experts in every layer, as wide as `intermediate_size`, that a softmax weighs."""

    experts: Key
    top: int
    #: Whether `norm_topk_prob` decides if the chosen weights sum to 1. Otherwise they do.
    has_switch: bool = True

    def read(self, config: Entries, model: ModelConfig) -> Mapping[str, Any]:
        is_normalized = not self.has_switch or Key(_NORMALIZED, False).read(config)
        return {
            "num_experts": _count(self.experts, config, least=2),
            "moe_router_topk": _count(Key(TOP_K, self.top), config),
            "moe_router_pre_softmax": not is_normalized,
        }

    def write(self, model: ModelConfig) -> Entries:
        entries = self.experts.write(model.experts) | {TOP_K: model.moe_router_topk}
        return (
            entries | {_NORMALIZED: not model.moe_router_pre_softmax}
            if self.has_switch
            else entries
        )


class QwenLayers(NamedTuple):
    """Qwen's experts have a width of their own, and may leave some layers dense."""

    width: int

    def read(self, config: Entries, model: ModelConfig) -> Mapping[str, Any]:
        step, dense = _count(Key("decoder_sparse_step", 1), config), config.get("mlp_only_layers")
        dense = [] if dense is None else dense
        if not (isinstance(dense, list) and all(type(each) is int for each in dense)):
            raise UserError("its mlp_only_layers must be a list of layers' numbers")
        marks = [(n + 1) % step == 0 and n not in dense for n in range(model.num_layers)]
        width = _count(Key(_WIDTH, self.width), config)
        return {"moe_layer_freq": spelt_expert_layers(marks), "moe_ffn_hidden_size": width}

    def write(self, model: ModelConfig) -> Entries:
        dense = [n for n, has_experts in enumerate(model.expert_layers) if not has_experts]
        return {_WIDTH: model.expert_size, "decoder_sparse_step": 1, "mlp_only_layers": dense}


class DeepSeekExperts:
    """Sigmoid scores with a bias and groups, shared experts, and dense layers at the start."""

    def read(self, config: Entries, model: ModelConfig) -> Mapping[str, Any]:
        if not config.get("rope_interleave", True):
            raise UserError("its rope_interleave is off, but our latent attention turns neighbours")
        dense = _count(Key("first_k_dense_replace", 3), config, least=0)
        count = Key("n_routed_experts", 256, also_read="num_local_experts")
        top, width = _count(Key(TOP_K, 8), config), _count(Key(_WIDTH, 2048), config)
        groups = _count(Key("n_group", 8, nullable=True), config)
        best = _count(Key("topk_group", 4, nullable=True), config)
        if best < groups and top // best != 2:
            raise UserError(
                f"a group's score is the sum of its best 2 experts in DeepSeek-V3, but of its best "
                f"{TOP_K} // topk_group in megatron3d, which is {top // best}"
            )
        if config.get(_NORMALIZED, True) != (top > 1):
            raise UserError(f"at {TOP_K} {top}, megatron3d has only {_NORMALIZED} {top > 1}")
        factor, shared = Key("routed_scaling_factor", 2.5).read(config), Key("n_shared_experts", 1)
        return {
            "num_experts": _count(count, config, least=2),
            "moe_layer_freq": spelt_expert_layers([n >= dense for n in range(model.num_layers)]),
            "moe_router_topk": top,
            "moe_ffn_hidden_size": width,
            "moe_shared_expert_intermediate_size": _count(shared, config) * width,
            "moe_router_score_function": "sigmoid",
            "moe_router_enable_expert_bias": True,
            "moe_router_bias_update_rate": 0,
            "moe_router_topk_scaling_factor": factor,
            **(
                {}
                if best == groups
                else {"moe_router_num_groups": groups, "moe_router_group_topk": best}
            ),
        }

    def write(self, model: ModelConfig) -> Entries:
        if not model.experts:
            return {"first_k_dense_replace": model.num_layers}
        groups, best = model.expert_groups or (1, 1)
        shared = model.moe_shared_expert_intermediate_size or 0
        return {
            "first_k_dense_replace": model.expert_layers.index(True),
            "n_routed_experts": model.experts,
            TOP_K: model.moe_router_topk,
            _WIDTH: model.expert_size,
            "n_shared_experts": max(1, shared // model.expert_size),
            "n_group": groups,
            "topk_group": best,
            _NORMALIZED: model.moe_router_topk > 1,
            "routed_scaling_factor": float(model.moe_router_topk_scaling_factor or 1),
        }


def _count(key: Key, config: Entries, least: int = 1) -> int:
    if type(value := key.read(config)) is not int or value < least:
        raise UserError(f"its {key.name} is {value!r}, but must be a whole number from {least} up")
    return value
