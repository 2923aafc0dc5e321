"""Reads a family's mapping in either direction."""

import re
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from megatron.config.errors import UserError
from megatron.config.fields import flag_name, without_none
from megatron.config.model import ModelConfig, Nonlinearity, nonlinearity_flags
from megatron.data.files import JSON
from megatron.model.gpt import fused_parts
from megatron.pretrained.hf.rope import rope_parameters
from megatron.pretrained.hf.settings import Entries, Key, Setting
from megatron.pretrained.hf.tensors import Counterpart, Form

#: The weight of a reward model's head. transformers has it in its sequence classifiers.
SCORE = "head.score"
#: Options that transformers obeys in every family, of which we have only the default.
_FIXED = {"is_causal": True, "per_layer_config": {}}
#: The first name of each is the one that we write.
_NONLINEARITIES: dict[str, Nonlinearity] = {
    **dict.fromkeys(
        ("gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu_python_tanh"), "gelu_tanh"
    ),
    **dict.fromkeys(("gelu", "gelu_python"), "gelu_erf"),
    **dict.fromkeys(("silu", "swish"), "silu"),
    "relu": "relu",
    "relu2": "squared_relu",
    "linear": "identity",
}
_JSON_TYPES: dict[object, set[type]] = {
    int: {int},
    float: {int, float},
    bool: {bool},
    tuple[float, ...]: {list},
}
#: They give the weights no meaning, so a family may lack them.
_DISPENSABLE = "attention_dropout", "hidden_dropout", "max_position_embeddings"

#: The names of a weight's tensors, in the few cases by the model.
Place = str | Form | Callable[[ModelConfig], str]


@dataclass(frozen=True, kw_only=True)
class Family:
    """One of transformers' architectures: its names for our flags and for our weights."""

    name: str
    model_type: str
    #: Its classes' names start with this. Those that are irregular follow.
    prefix: str
    language_model: str | None = None
    classifier: str | None = None
    #: By our canonical flag.
    keys: Mapping[str, Key]
    #: The entries that are not one flag each.
    settings: tuple[Setting, ...] = ()
    #: Our flags that are the same throughout the family, if that is not their default.
    implied: Mapping[str, object] = field(default_factory=dict)
    is_gated: bool = False
    #: Their options of which we have only the default.
    fixed: Mapping[str, object]
    tensors: Mapping[str, str]
    block: str
    block_tensors: Mapping[str, Place]
    #: How many layers past the last its files may have, for multi-token prediction.
    extra_layers: Key | None = None

    def variant(
        self,
        *,
        keys: Mapping[str, Key] = {},
        defaults: Mapping[str, object] = {},
        implied: Mapping[str, object] = {},
        fixed: Mapping[str, object] = {},
        block_tensors: Mapping[str, Place] = {},
        **others: Any,
    ) -> Self:
        """A family that differs from this one. Its mappings add to ours, and overrule them.

        `defaults` are, by our flag, the values of its keys in a config.json that lacks them.
        """
        keys = {**_without(self.keys, implied), **keys}
        keys |= {ours: keys[ours]._replace(default=value) for ours, value in defaults.items()}
        return replace(
            self,
            keys=keys,
            implied={**_without(self.implied, keys), **implied},
            fixed={**_without(self.fixed, [key.name for key in keys.values()]), **fixed},
            block_tensors={**self.block_tensors, **block_tensors},
            **others,
        )

    @property
    def classes(self) -> tuple[str, str]:
        """With the language model's head, and with a reward model's."""
        return (
            self.language_model or f"{self.prefix}ForCausalLM",
            self.classifier or f"{self.prefix}ForSequenceClassification",
        )

    def read_config(self, config: Entries) -> ModelConfig:
        if share := rope_parameters(config).get("partial_rotary_factor"):
            config = {**config, "partial_rotary_factor": share}
        for name, value in {**_FIXED, **self.fixed}.items():
            if config.get(name) not in (None, value):
                raise UserError(f"its {name} is {config[name]}, but megatron3d has only {value}")
        flags = {**self.implied, "model_vocab_size": Key("vocab_size").read(config)}
        flags |= {ours: key.read(config) for ours, key in self.keys.items()}
        if (name := str(flags.pop("nonlinearity", "gelu_new"))) not in _NONLINEARITIES:
            raise UserError(f"its activation is {name}, which megatron3d lacks")
        flags |= nonlinearity_flags(_NONLINEARITIES[name], self.is_gated)
        flags["group_query_attention"] = flags.get("num_query_groups") is not None
        for setting in self.settings:
            flags |= setting.read(config, _model(flags))
        return _model(flags)

    def write_config(self, model: ModelConfig) -> dict[str, JSON]:
        name = next(name for name, ours in _NONLINEARITIES.items() if ours == model.nonlinearity)
        usual = self.keys["nonlinearity"].default if "nonlinearity" in self.keys else name
        name = usual if _NONLINEARITIES[usual] == model.nonlinearity else name
        flags = model.canonical() | {"nonlinearity": name}
        config = {"model_type": self.model_type, "vocab_size": model.model_vocab_size or 1}
        for ours, key in self.keys.items():
            config |= key.write(flags.get(ours))
        for setting in self.settings:
            config |= setting.write(model)
        return config

    def obstacle(self, model: ModelConfig) -> str | None:
        """The first option that would not survive the way there and back."""
        ours = model.canonical()
        if model.experts and "mlp.router" not in self.block_tensors:
            return "--num-experts"
        if model.multi_latent_attention != ("multi_latent_attention" in self.implied):
            return (
                "a model without " * (not model.multi_latent_attention) + "--multi-latent-attention"
            )
        if (
            not (model.experts or model.multi_latent_attention)
            and "mlp.router" in self.block_tensors
        ):
            return "a model without --num-experts"
        # With any of these wrong, the way back may make no valid model to compare with.
        needed = {"position_embedding_type": "absolute", **self.implied}
        if self.is_gated != bool(model.gate):
            needed["glu_activation"] = "swiglu" if self.is_gated else None
        if "kv_channels" in ours and "kv_channels" not in self.keys:
            needed["kv_channels"] = model.hidden_size / model.num_attention_heads
        unscaled = ours | {"position_embedding_type": model.positions}
        if found := _difference(unscaled, unscaled | needed):
            return found
        try:
            return _difference(ours, self.read_config(self.write_config(model)).canonical())
        except UserError as error:
            return f"this model ({error})"

    def counterpart(self, name: str, model: ModelConfig) -> Counterpart | None:
        module, suffix = re.fullmatch(r"(.*?)(\.weight|\.bias|)", name).groups()  # type: ignore[union-attr]
        prefix, form = "", "score.weight" if name == SCORE else self.tensors.get(module)
        found: Place | None = form
        if match := re.fullmatch(r"blocks\.(\d+)\.(.*)", module):
            prefix, found = f"{self.block}.{match[1]}.", self.block_tensors.get(match[2])
        if found is None:
            return None
        found = found(model) if callable(found) else found
        found = Form(found) if isinstance(found, str) else found
        names = [f"{prefix}{each}{suffix}" for each in found.names]
        return Counterpart(names, found, fused_parts(model, name))


def _without(mapping: Mapping[str, Any], names: Container[str]) -> dict[str, Any]:
    return {name: value for name, value in mapping.items() if name not in names}


def _model(flags: Mapping[str, Any]) -> ModelConfig:
    given = {name: value for name, value in flags.items() if value is not None}
    for name, value in given.items():
        kind = without_none(ModelConfig.__dataclass_fields__[name].type)
        if kind in _JSON_TYPES and type(value) not in _JSON_TYPES[kind]:
            raise UserError(f"its value for {flag_name(name)} is {value!r}, of the wrong type")
    return ModelConfig.from_stored(given)


def _difference(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> str | None:
    for name in {**ours, **theirs}:
        value = ours.get(name)
        if value != theirs.get(name) and name not in (*_DISPENSABLE, "model_vocab_size"):
            if value is None or value is False:
                return f"a model without {flag_name(name)}"
            return flag_name(name) + ("" if value is True else f" {value}")
    return None
