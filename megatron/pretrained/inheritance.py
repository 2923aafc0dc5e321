"""--pretrained-checkpoint: what a command's flags take from the model that it names."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron.config.changes import require_original_length, require_positions
from megatron.config.errors import UserError
from megatron.config.flags.building import build_config
from megatron.config.job import JobConfig, Opened
from megatron.config.model import ModelConfig
from megatron.config.run import CheckpointConfig
from megatron.config.tokenizer import TokenizerConfig

if TYPE_CHECKING:
    from megatron.data.tokenizer import Tokenizer
    from megatron.data.tokenizer.templates import Template
    from megatron.pretrained.reader import Pretrained

_LONGEST_DEFAULT_SEQUENCE = 2048


def open_pretrained(
    name: str, flags: TokenizerConfig | None = None, opened: Opened | None = None
) -> "Pretrained":
    """A name on the Hub, a Hugging Face folder, a checkpoint or a folder of them.

    With the run's tokenizer `flags`, the model gains the tokens of their --chat-template. A model
    is taken from those `opened` before, or else joins them.
    """
    from megatron.data.tokenizer.templates import with_template
    from megatron.pretrained.growth import Grown

    source = _open(name, flags, opened)
    if flags is None or flags.chat_template is None:
        return source
    before = _tokenizer_for(source, flags)
    return Grown(source, before, with_template(before, _template(flags.chat_template)))


def open_checkpoint(
    path: Path, flags: TokenizerConfig | None = None, *, averaged: bool = False
) -> "Pretrained":
    """A checkpoint of ours, Megatron's or DeepSpeed's, or the latest in a folder of them."""
    from megatron.checkpoint.choice import choose_checkpoint
    from megatron.pretrained.foreign.model import ForeignModel
    from megatron.pretrained.reader import OwnCheckpoint

    choice = choose_checkpoint(CheckpointConfig(load=path))
    if (foreign := choice.foreign) is None:
        return OwnCheckpoint(choice, averaged)
    if averaged:
        raise UserError(f"{foreign} holds no moving average. Drop --ema.")
    return ForeignModel.open(foreign, flags)


def _open(
    name: str, flags: TokenizerConfig | None = None, opened: Opened | None = None
) -> "Pretrained":
    from megatron.pretrained.foreign.model import ForeignModel
    from megatron.pretrained.hf.source import HuggingFaceModel

    if not name.strip():
        raise UserError("the model's name is empty. Is a variable in your script unset?")
    path, opened = Path(name), Opened() if opened is None else opened
    if (source := opened.get(name) or opened.get((name, flags))) is None:
        source = open_checkpoint(path, flags) if _has_checkpoints(path) else HuggingFaceModel(name)
        for each in name, source.name:  # Only Megatron's checkpoints are read with the flags.
            opened[(each, flags) if isinstance(source, ForeignModel) else each] = source
    return source


def _has_checkpoints(path: Path) -> bool:
    from megatron.checkpoint.folder import foreign_checkpoints, is_checkpoint, list_checkpoints
    from megatron.checkpoint.foreign import format_of, latest_foreign
    from megatron.data.nodes import exists
    from megatron.pretrained.hf.source import CONFIG

    if not (exists(path) and path.is_dir()) or (path / CONFIG).exists():
        return False
    if (path / "adapter_config.json").exists():
        raise UserError(
            f"{path} is a PEFT adapter, and no whole model. Give the checkpoint that it was "
            "exported from, or merge it into its base model."
        )
    is_theirs = format_of(path) or latest_foreign(path) or foreign_checkpoints(path)
    return bool(is_theirs or is_checkpoint(path) or list_checkpoints(path, "the folder"))


def inherit(given: Mapping[str, Any]) -> Mapping[str, Any]:
    """The typed flags on top of the model's own, and the open model. Only it imports torch."""
    if given.get("pretrained_checkpoint") is None:
        return given
    from megatron.pretrained.hf.revisions import pinned_models

    given = {**given, **pinned_models(given)}
    tokenizer, opened = build_config(TokenizerConfig, given), Opened()
    source = open_pretrained(given["pretrained_checkpoint"], tokenizer, opened)
    longest = source.model.max_position_embeddings or _LONGEST_DEFAULT_SEQUENCE
    flags = {
        "seq_length": min(longest, _LONGEST_DEFAULT_SEQUENCE),
        **source.model.canonical_under(given),
    }
    if source.buffers and "moe_router_enable_expert_bias" not in given:
        flags.setdefault("moe_router_bias_update_rate", 0)  # Balancing is never inherited.
    asked, trained = ModelConfig.from_stored(flags), source.model
    positions = max(flags["seq_length"], asked.max_position_embeddings or 0)
    require_positions(trained, positions, source.name)
    require_original_length(trained, asked, source.name)
    pairs = {"--model-vocab-size": (asked.model_vocab_size, trained.model_vocab_size)} | {
        flag: (value, trained.architecture()[flag]) for flag, value in asked.architecture().items()
    }
    for flag, (now, before) in pairs.items():
        if now != before:
            raise UserError(f"{flag} is {now}, but {source.name} has {before}. Drop the flag.")
    return flags | {"opened": opened}


def choose_tokenizer(config: JobConfig, opened: Opened | None = None) -> "Tokenizer":
    """The pretrained model's, unless it has none. Flags that name another are refused."""
    from megatron.data.tokenizer import load_tokenizer
    from megatron.data.tokenizer.templates import with_template

    flags, name = config.tokenizer, config.pretrained
    if name is None:
        chosen = load_tokenizer(dataclasses.replace(flags, chat_template=None))
    else:
        chosen = _tokenizer_for(_open(name, flags, opened), flags)
    if flags.chat_template is None:
        return chosen
    return with_template(chosen, _template(flags.chat_template))


def _template(name: str) -> "Template":
    """One of our checkpoints can lend its template too."""
    from megatron.data.tokenizer.templates import read_template, template_of

    if _has_checkpoints(Path(name)) and (tokenizer := _open(name).tokenizer()):
        return template_of(tokenizer, name)
    return read_template(name)


def _tokenizer_for(source: "Pretrained", flags: TokenizerConfig) -> "Tokenizer":
    """Before any --chat-template."""
    from megatron.data.tokenizer import NullTokenizer, load_tokenizer
    from megatron.pretrained.hf.source import HuggingFaceModel

    flags = dataclasses.replace(flags, chat_template=None)
    own, rows = source.tokenizer(), source.model.vocab_rows(0)
    named = load_tokenizer(flags) if flags != TokenizerConfig() else None
    if own and named and not own.agrees_with(named.description()):
        raise UserError(f"{source.name} brings a tokenizer, and the flags name another. Drop them.")
    chosen = (
        (named if isinstance(own, NullTokenizer) else None) or own or named or NullTokenizer(rows)
    )
    if chosen.vocab_size > rows:
        raise UserError(
            f"the tokenizer has {chosen.vocab_size:,} ids, but {source.name} only {rows:,} "
            "embeddings. Use the tokenizer that it was trained with."
        )
    holder = source if isinstance(source, HuggingFaceModel) else own or chosen
    chosen.generation = holder.generation
    return chosen
