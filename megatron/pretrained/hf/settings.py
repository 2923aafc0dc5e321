"""The entries of config.json, each read into our flags and written from them."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from megatron.config.errors import UserError
from megatron.config.model import ModelConfig
from megatron.config.patterns import spelt_pattern, spelt_windows
from megatron.data.files import JSON

Entries = Mapping[str, JSON]

SLIDING, FULL = _KINDS = "sliding_attention", "full_attention"
UNTIED = "untie_embeddings_and_output_weights"
_REQUIRED = object()


class Key(NamedTuple):
    """An entry that is one of our flags."""

    name: str
    default: Any = _REQUIRED
    negated: bool = False
    #: Our values for its false and its true.
    meanings: tuple[str, str] | None = None
    #: Whether null means "none". Otherwise it stands for the default.
    nullable: bool = False
    #: Another entry that must say the same, where it is there.
    also_read: str | None = None
    also_written: str | None = None

    def read(self, config: Entries) -> JSON:
        names = [name for name in (self.name, self.also_read) if name and name in config]
        values = [config[name] for name in names if self.nullable or config[name] is not None]
        first, *others = values or [self.default]
        if others and others != [first]:
            raise UserError(
                f"its {names[0]} is {first} and its {names[1]} {others[0]}, where megatron3d "
                "has one setting for both"
            )
        if first is _REQUIRED:
            raise UserError(f"its config.json lacks {self.name}")
        if isinstance(self.default, bool) and first not in (False, True):
            raise UserError(f"its {self.name} is {first!r}, but must be true or false")
        if self.meanings:
            return self.meanings[bool(first)]
        return not first if self.negated else first

    def write(self, value: JSON) -> dict[str, JSON]:
        if value is None and not self.nullable:
            return {}
        if self.meanings:
            value = value == self.meanings[1]
        elif self.negated:
            value = not value
        elif isinstance(value, tuple):
            value = list(value)
        return dict.fromkeys(filter(None, (self.name, self.also_written)), value)


SIZES = {
    "num_layers": Key("num_hidden_layers"),
    "hidden_size": Key("hidden_size"),
    "num_attention_heads": Key("num_attention_heads"),
}


class Setting(Protocol):
    """Entries that together make some of our flags."""

    def read(self, config: Entries, model: ModelConfig) -> Mapping[str, Any]:
        """Our flags. `model` has those of the family's keys, and of the settings before this."""

    def write(self, model: ModelConfig) -> Entries: ...


class Constants(NamedTuple):
    """Entries that every export has, for readers whose defaults differ."""

    entries: Entries

    def read(self, config: Entries, model: ModelConfig) -> Mapping[str, Any]:
        return {}

    def write(self, model: ModelConfig) -> Entries:
        return self.entries


class Windows(NamedTuple):
    """`sliding_window`, in the layers that `layer_types` marks."""

    default: int | None
    #: Whether a layer has the window, if `layer_types` is absent. None is a family where all do.
    rule: Callable[[Entries, int], object] | None = None
    #: Whether `use_sliding_window` must be set too.
    has_switch: bool = False

    def read(self, config: Entries, model: ModelConfig) -> Mapping[str, Any]:
        size = config.get("sliding_window", self.default)
        if self.has_switch and not config.get("use_sliding_window"):
            size = None
        if size is not None and not (type(size) is int and 0 < size < 10**9):
            raise UserError(f"its sliding_window is {size!r}, which is no number of tokens")
        layers, kinds = range(model.num_layers), config.get("layer_types")
        if kinds is None:
            marks = [size and (self.rule is None or self.rule(config, n)) for n in layers]
        elif not (
            isinstance(kinds, list) and len(kinds) == len(layers) == sum(map(kinds.count, _KINDS))
        ):
            raise UserError(f"its layer_types must be {SLIDING} or {FULL} for each of its layers")
        elif any(marks := [kind == SLIDING for kind in kinds]) and size is None:
            raise UserError(f"its layer_types have {SLIDING}, but its sliding_window is off")
        return spelt_windows([size if is_marked else None for is_marked in marks])

    def write(self, model: ModelConfig) -> Entries:
        size = next(filter(None, model.windows), None)
        switch = {"use_sliding_window": size is not None} if self.has_switch else {}
        if self.rule is None:
            return {"sliding_window": size, **switch}
        kinds = [SLIDING if each else FULL for each in model.windows]
        return {"sliding_window": size or self.default, "layer_types": kinds, **switch}


class NoRope:
    """`no_rope_layers`, which despite its name has a 1 for each layer with RoPE."""

    @staticmethod
    def skips(config: Entries, layer: int) -> bool:
        if (rotates := config.get("no_rope_layers")) is None:
            return (layer + 1) % config.get("no_rope_layer_interval", 4) == 0
        if not (isinstance(rotates, list) and rotates[layer : layer + 1] in ([0], [1])):
            raise UserError("its no_rope_layers must have a 0 or 1 for each of its layers")
        return not rotates[layer]

    def read(self, config: Entries, model: ModelConfig) -> Mapping[str, Any]:
        marks = [self.skips(config, layer) for layer in range(model.num_layers)]
        return {"no_rope_freq": spelt_pattern(marks, True)}

    def write(self, model: ModelConfig) -> Entries:
        return {"no_rope_layers": [int(not each) for each in model.unrotated]}


class QueryScalar:
    """`query_pre_attn_scalar`: the scores are divided by its root. It is a whole number."""

    def read(self, config: Entries, model: ModelConfig) -> Mapping[str, Any]:
        scalar = Key("query_pre_attn_scalar", 256).read(config)
        if not (isinstance(scalar, int | float) and scalar > 0):
            raise UserError(f"its query_pre_attn_scalar is {scalar!r}, but must be above 0")
        return {"softmax_scale": scalar**-0.5}

    def write(self, model: ModelConfig) -> Entries:
        return {"query_pre_attn_scalar": round(model.score_scale**-2)}
