"""Reads a family's mapping in either direction."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from megatron.config.errors import UserError
from megatron.config.fields import flag_name
from megatron.config.model import ModelConfig, Nonlinearity, nonlinearity_flags
from megatron.data.files import JSON
from megatron.model.gpt import fused_parts
from megatron.pretrained.hf.tensors import Counterpart, Form

#: The weight of a reward model's head. transformers has it in its sequence classifiers.
SCORE = "head.score"
#: Stands for the `rope_scaling` of Llama 3.1, of which only the factor varies.
LLAMA3_FACTOR = "rope_scaling.factor"
_LLAMA3 = {
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
#: Options that transformers obeys in every family, of which we have only the default.
_FIXED = {"is_causal": True, "per_layer_config": {}}
_REQUIRED = object()
#: The first name of each is the one that we write.
_NONLINEARITIES: dict[str, Nonlinearity] = {
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast"), "gelu_tanh"),
    **dict.fromkeys(("gelu", "gelu_python"), "gelu_erf"),
    **dict.fromkeys(("silu", "swish"), "silu"),
    "relu": "relu",
    "relu2": "squared_relu",
    "linear": "identity",
}
#: They give the weights no meaning, so a family may lack them.
_DISPENSABLE = "attention_dropout", "hidden_dropout", "max_position_embeddings"


class Key(NamedTuple):
    """An entry of config.json."""

    name: str
    default: Any = _REQUIRED
    negated: bool = False
    #: Another entry that must say the same, where it is there.
    also_read: str | None = None
    also_written: str | None = None

    def read(self, config: Mapping[str, JSON]) -> JSON:
        names = [name for name in (self.name, self.also_read) if name in config]
        values = [config[name] for name in names if name] or [self.default]
        if values[0] != values[-1]:
            raise UserError(
                f"its {names[0]} is {values[0]} and its {names[1]} {values[1]}, where megatron3d "
                "has one setting for both"
            )
        if values[0] is _REQUIRED:
            raise UserError(f"its config.json lacks {self.name}")
        return not values[0] if self.negated else values[0]


@dataclass(frozen=True, kw_only=True)
class Family:
    """One of transformers' architectures: its names for our flags and for our weights."""

    name: str
    model_type: str
    #: With the language model's head, and with a reward model's.
    classes: tuple[str, str]
    #: By our canonical flag.
    keys: Mapping[str, Key]
    #: Our flags that are the same throughout the family, if that is not their default.
    implied: Mapping[str, object] = field(default_factory=dict)
    is_gated: bool = False
    #: Their options of which we have only the default.
    fixed: Mapping[str, object]
    tensors: Mapping[str, str]
    block: str
    block_tensors: Mapping[str, str | Form]

    def read_config(self, stored: Mapping[str, JSON]) -> ModelConfig:
        config = _flattened(stored)
        for name, value in {**_FIXED, **self.fixed, **self._fixed_rope}.items():
            if config.get(name, value) != value:
                raise UserError(f"its {name} is {config[name]}, but megatron3d has only {value}")
        flags = {**self.implied, "model_vocab_size": Key("vocab_size").read(config)}
        flags |= {ours: key.read(config) for ours, key in self.keys.items()}
        if (name := str(flags.pop("nonlinearity", "gelu_new"))) not in _NONLINEARITIES:
            raise UserError(f"its activation is {name}, which megatron3d lacks")
        flags |= nonlinearity_flags(_NONLINEARITIES[name], self.is_gated)
        flags["group_query_attention"] = flags.get("num_query_groups") is not None
        flags["use_rope_scaling"] = flags.get("rope_scaling_factor") is not None
        return ModelConfig.from_stored({k: v for k, v in flags.items() if v is not None})

    def write_config(self, model: ModelConfig) -> dict[str, JSON]:
        name = next(name for name, ours in _NONLINEARITIES.items() if ours == model.nonlinearity)
        flags = model.canonical() | {"nonlinearity": name}
        config = {"model_type": self.model_type, "vocab_size": model.model_vocab_size or 1}
        for ours, key in self.keys.items():
            if (value := flags.get(ours)) is not None:
                names = filter(None, (key.name, key.also_written))
                config |= dict.fromkeys(names, not value if key.negated else value)
        if factor := config.pop(LLAMA3_FACTOR, None):
            config["rope_scaling"] = {"rope_type": "llama3", "factor": factor, **_LLAMA3}
        return config

    def obstacle(self, model: ModelConfig) -> str | None:
        """The first option that would not survive the way there and back."""
        ours = model.canonical()
        # With any of these wrong, the way back may make no valid model to compare with.
        needed = {"position_embedding_type": "absolute", **self.implied}
        if self.is_gated != bool(model.gate):
            needed["glu_activation"] = "swiglu" if self.is_gated else None
        if "kv_channels" not in self.keys:
            needed["kv_channels"] = model.hidden_size / model.num_attention_heads
        if found := _difference(ours, ours | needed):
            return found
        try:
            return _difference(ours, self.read_config(self.write_config(model)).canonical())
        except UserError as error:
            return f"this model ({error})"

    def counterpart(self, name: str, model: ModelConfig) -> Counterpart | None:
        module, suffix = re.fullmatch(r"(.*?)(\.weight|\.bias|)", name).groups()  # type: ignore[union-attr]
        prefix, form = "", "score.weight" if name == SCORE else self.tensors.get(module)
        found: Form | str | None = form
        if match := re.fullmatch(r"blocks\.(\d+)\.(.*)", module):
            prefix, found = f"{self.block}.{match[1]}.", self.block_tensors.get(match[2])
        if found is None:
            return None
        found = Form(found) if isinstance(found, str) else found
        names = [f"{prefix}{each}{suffix}" for each in found.names]
        return Counterpart(names, found, fused_parts(model, name))

    @property
    def _fixed_rope(self) -> dict[str, object]:
        return {} if "rope_scaling_factor" in self.keys else {LLAMA3_FACTOR: None}


def _difference(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> str | None:
    for name in {**ours, **theirs}:
        value = ours.get(name)
        if value != theirs.get(name) and name not in (*_DISPENSABLE, "model_vocab_size"):
            if value is None or value is False:
                return f"a model without {flag_name(name)}"
            return flag_name(name) + ("" if value is True else f" {value}")
    return None


def _flattened(config: Mapping[str, JSON]) -> dict[str, JSON]:
    """transformers 5 nests the rotary settings, and 4 only those of their scaling."""
    rope = {**(config.get("rope_parameters") or {}), **(config.get("rope_scaling") or {})}
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "llama3" and _LLAMA3.items() <= rope.items():
        rope[LLAMA3_FACTOR] = rope.get("factor")
    elif kind != "default":
        raise UserError(f"its rope_scaling is {rope}, but megatron3d has only that of Llama 3.1")
    return {name: value for name, value in {**config, **rope}.items() if value is not None}
