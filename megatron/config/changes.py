"""How the flags of a run differ from those that its weights were trained with."""

from collections.abc import Iterable, Mapping
from typing import Any

from megatron.config.errors import UserError
from megatron.config.fields import flag_name
from megatron.config.model import ModelConfig

_LONGEST_SHOWN = 80
#: These act only on a new run.
_BESIDE_THE_POINT = "init_method_std", "initial_loss_scale"


def changed_flags(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    return {
        name: flag_name(name) + _change(before[name], value)
        for name, value in now.items()
        if before.get(name, value) != value
    }


def _change(before: object, now: object) -> str:
    old, new = ("unset" if each is None else str(each) for each in (before, now))
    return f" {old} -> {new}" if len(old + new) < _LONGEST_SHOWN else ""


def changed_model_flags(trained: ModelConfig, model: ModelConfig) -> dict[str, str]:
    """It includes flags that were idle before, such as those of a new rotary scaling."""
    now = model.canonical()
    if model.window_rotary_base == trained.window_rotary_base:
        now.pop("window_rotary_base", None)  # Its spelling depends on the other layers' settings.
    return changed_flags(dict(trained.flags()) | trained.canonical(), now)


def kept_model_flags(trained: ModelConfig, model: ModelConfig) -> set[str]:
    """The flags that mean the same in both, however they are spelt."""
    return model.canonical().keys() - changed_model_flags(trained, model).keys()


def now_in_force(changes: Mapping[str, str], unsaid: Iterable[str] = ()) -> list[str]:
    """A notice of the changes, if there are any: flags beat the checkpoint."""
    said = [words for name, words in changes.items() if name not in (*_BESIDE_THE_POINT, *unsaid)]
    return [f"Changed since then, and now in force: {', '.join(said)}"] if said else []


def changes_to(
    trained: ModelConfig, model: ModelConfig, others: Mapping[str, str] | None = None
) -> list[str]:
    """A notice of what a model's flags change, however they are spelt, and of the `others`."""
    changes = changed_model_flags(trained, model)
    return now_in_force({**changes, **(others or {})}, ["model_vocab_size"])


def require_positions(trained: ModelConfig, wanted: int | None, name: str) -> None:
    """Refuse more positions than a trained table of absolute ones has."""
    rows = trained.max_position_embeddings or 0
    if trained.positions == "absolute" and (wanted or 0) > rows:
        raise UserError(
            f"{name} has learned {rows} absolute positions, and their table cannot grow to "
            f"{wanted}. Use --max-position-embeddings {rows}, and a --seq-length up to that."
        )


def require_original_length(trained: ModelConfig, model: ModelConfig, name: str) -> None:
    """Refuse a new YaRN or LongRoPE that would take Megatron's default for the trained length."""
    kind, length = model.rope_scaling, trained.max_position_embeddings
    is_new = kind in ("yarn", "longrope") and kind != trained.rope_scaling
    is_stated = model.is_set("rope_original_max_position_embeddings")
    if is_new and not is_stated and length != model.original_length:
        raise UserError(
            "say which length the new rotary scaling extends: add "
            f"--rope-original-max-position-embeddings {length or 'N'}, if {name} was "
            "trained at that."
        )
