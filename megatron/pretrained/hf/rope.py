"""The rotary settings of config.json, in the spellings of transformers 4 and 5.

Version 4 has `rope_theta` at the top, and the scaling in `rope_scaling`. Version 5 has both in
`rope_parameters`, which in some families holds one such entry for each type of layer. We write
version 4's, which version 5, vLLM and llama.cpp also read.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from megatron.config.errors import UserError
from megatron.config.model import ModelConfig
from megatron.data.files import JSON
from megatron.pretrained.hf.settings import FULL, SLIDING, Entries, Key

_LENGTH = "original_max_position_embeddings"
_GAIN = {"rotary_attention_factor": Key("attention_factor", None)}
_ORIGINAL = {"rope_original_max_position_embeddings": Key(_LENGTH)}
#: By `rope_type`: the flags that choose it, and the keys of its other flags.
_SCALINGS: dict[str, tuple[dict[str, Any], dict[str, Key]]] = {
    "default": ({}, {}),
    "linear": ({}, {"rotary_seq_len_interpolation_factor": Key("factor")}),
    "llama3": (
        {"use_rope_scaling": True},
        {
            "rope_scaling_factor": Key("factor"),
            "rope_low_freq_factor": Key("low_freq_factor"),
            "rope_high_freq_factor": Key("high_freq_factor"),
            **_ORIGINAL,
        },
    ),
    "yarn": (
        {"position_embedding_type": "yarn"},
        {
            "rotary_scaling_factor": Key("factor"),
            "yarn_beta_fast": Key("beta_fast", 32),
            "yarn_beta_slow": Key("beta_slow", 1),
            "no_yarn_correction_range_round_to_int": Key("truncate", True, negated=True),
            **_ORIGINAL,
            **_GAIN,
        },
    ),
    "longrope": (
        {},
        {
            "longrope_short_factors": Key("short_factor"),
            "longrope_long_factors": Key("long_factor"),
            "rotary_scaling_factor": Key("factor"),
            **_ORIGINAL,
            **_GAIN,
        },
    ),
}
_UNSCALED = "rope_type", "type", "rope_theta", "partial_rotary_factor"
_KNOWN = {key.name for _, keys in _SCALINGS.values() for key in keys.values()}
_KNOWN |= {*_UNSCALED, "mscale", "mscale_all_dim", "finetuned"}


class Rope(NamedTuple):
    """A family's rotary base and scaling."""

    base: float = 10_000
    #: In a family whose layers with a window have no scaling: version 4's key for their base.
    window_base: Key | None = None
    #: Phi-3 has no other scaling, two more names for it, and its original length at the top.
    only_longrope: bool = False
    #: What version 4 calls the base.
    key: str = "rope_theta"

    def read(self, config: Entries, model: ModelConfig) -> Mapping[str, Any]:
        rope = rope_parameters(config)
        if self.window_base is None and {FULL, SLIDING} & set(config.get("rope_parameters") or ()):
            raise UserError("its rope_parameters go by the type of layer, unlike its family's")
        base = rope.get("rope_theta") or Key(self.key, self.base).read(config)
        flags = {"rotary_base": base, **self._scaling(rope, config, model)}
        if self.window_base:
            local = (config.get("rope_parameters") or {}).get(SLIDING) or {}
            if _kind(local) == "default":
                base = local.get("rope_theta") or self.window_base.read(config)
                flags["window_rotary_base"] = base
            elif local != rope:
                raise UserError(f"its {SLIDING} layers have a rotary scaling of their own")
        return flags

    def _scaling(self, rope: Entries, config: Entries, model: ModelConfig) -> dict[str, Any]:
        kind = _kind(rope)
        if self.only_longrope and kind in ("su", "yarn"):
            kind = "longrope"
        if kind not in (kinds := ["default", "longrope"] if self.only_longrope else _SCALINGS):
            raise UserError(f"its rope_scaling is {kind}, which is none of {', '.join(kinds)}")
        if kind == "default" and rope.get("factor", 1) != 1:
            raise UserError("its rope_scaling has a factor, but no rope_type that uses one")
        if unknown := sorted(set(rope) - _KNOWN):
            raise UserError(f"its rope_scaling has {unknown[0]}, which megatron3d lacks")
        if self.window_base and rope.get("truncate") is False:
            raise UserError("its rope_scaling has truncate, which transformers ignores there")
        longest = model.max_position_embeddings or 1
        at_top = None if self.window_base else config.get(_LENGTH)
        length = at_top or rope.get(_LENGTH) or (4096 if self.only_longrope else longest)
        implied = {"factor": max(longest / length, 1)} if kind in ("yarn", "longrope") else {}
        choice, keys = _SCALINGS[kind]
        flags = {name: key.read({**implied, **rope, _LENGTH: length}) for name, key in keys.items()}
        if kind == "yarn" and rope.get("mscale") and rope.get("mscale_all_dim"):
            flags |= {name: rope[name] for name in ("mscale", "mscale_all_dim")}
        elif model.multi_latent_attention and kind != "default" and rope.get("mscale_all_dim"):
            raise UserError("its rope_scaling has mscale_all_dim, which needs yarn and an mscale")
        return choice | flags

    def write(self, model: ModelConfig) -> Entries:
        kind, flags = model.rope_scaling or "default", model.canonical()
        scaling: dict[str, JSON] = {"rope_type": kind}
        for name, key in _SCALINGS[kind][1].items():
            if (entry := key.write(flags[name])) != {key.name: key.default}:
                scaling |= entry
        if flags.get("mscale_all_dim"):
            scaling |= {name: float(flags[name]) for name in ("mscale", "mscale_all_dim")}
        entries: dict[str, JSON] = {self.key: float(model.rotary_base)}
        if self.only_longrope and kind == "longrope":
            entries |= _as_phi3(scaling, model)
        elif kind != "default":
            entries["rope_scaling"] = scaling
        if self.window_base:
            full = scaling | {"rope_theta": float(model.rotary_base)}
            base = model.window_rotary_base
            local = {"rope_type": "default", "rope_theta": float(base)} if base else full
            entries = self.window_base.write(local["rope_theta"]) | entries
            entries["rope_parameters"] = {FULL: full, SLIDING: local}
        return entries


def _as_phi3(scaling: Entries, model: ModelConfig) -> Entries:
    """Version 4 allows no entry beside the two lists, and takes the factor from the lengths."""
    length, factor = model.original_length, model.rotary_scaling_factor
    longest = max(round(factor * length), model.max_position_embeddings or 0)
    implied = ["rope_type", _LENGTH] + ["factor"] * (longest / length == factor)
    scaling = {"type": "longrope"} | {k: v for k, v in scaling.items() if k not in implied}
    return {"max_position_embeddings": longest, _LENGTH: length, "rope_scaling": scaling}


def rope_parameters(config: Entries) -> dict[str, JSON]:
    """Both versions' entries as one, for the layers without a window."""
    new, old = (config.get(name) or {} for name in ("rope_parameters", "rope_scaling"))
    by_layer = [new.get(kind) or {} for kind in (FULL, SLIDING)] if isinstance(new, dict) else []
    if not all(isinstance(each, dict) for each in (new, old, *by_layer)):
        raise UserError("its rope_parameters and rope_scaling must be objects")
    if FULL in new or SLIDING in new:
        new = by_layer[0]
    if "type" in old:
        new = {**new, "rope_type": old["type"]}
    return {name: value for name, value in {**new, **old}.items() if value is not None}


def _kind(rope: Entries) -> str:
    return str(rope.get("rope_type", rope.get("type", "default")))
