"""--pretrained-checkpoint: what a command's flags take from the model that it names."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron.config.errors import UserError
from megatron.config.model import ModelConfig
from megatron.config.tokenizer import TokenizerConfig
from megatron.config.training import TrainConfig

if TYPE_CHECKING:
    from megatron.checkpoint.pretrained import Pretrained
    from megatron.data.tokenizer import Tokenizer

_LONGEST_DEFAULT_SEQUENCE = 2048


def open_pretrained(name: str) -> "Pretrained":
    """A name on the Hub, a Hugging Face folder, one of our checkpoints or a folder of them."""
    from megatron.checkpoint.folder import is_checkpoint, list_checkpoints
    from megatron.checkpoint.pretrained import OwnCheckpoint
    from megatron.hf.source import CONFIG, HuggingFaceModel

    if not name.strip():
        raise UserError("the model's name is empty. Is a variable in your script unset?")
    path = Path(name)
    is_ours = path.is_dir() and not (path / CONFIG).exists()
    if is_ours and (is_checkpoint(path) or list_checkpoints(path, "the folder")):
        return OwnCheckpoint(path)
    return HuggingFaceModel(name)


def inherit(given: Mapping[str, Any]) -> Mapping[str, Any]:
    """The typed flags on top of the model's own. Only then is torch imported."""
    if (name := given.get("pretrained_checkpoint")) is None:
        return given
    source = open_pretrained(name)
    longest = source.model.max_position_embeddings or _LONGEST_DEFAULT_SEQUENCE
    flags = {
        "seq_length": min(longest, _LONGEST_DEFAULT_SEQUENCE),
        **source.model.canonical(),
        **given,
    }
    asked, trained = ModelConfig.from_stored(flags), source.model
    pairs = {"--model-vocab-size": (asked.model_vocab_size, trained.model_vocab_size)} | {
        flag: (value, trained.architecture()[flag]) for flag, value in asked.architecture().items()
    }
    for flag, (now, before) in pairs.items():
        if now != before:
            raise UserError(f"{flag} is {now}, but {source.name} has {before}. Drop the flag.")
    if trained.positions == "absolute" and flags["seq_length"] > longest:
        raise UserError(
            f"--seq-length {flags['seq_length']} is above the {longest} positions of "
            f"{source.name}. Lower it."
        )
    return flags


def choose_tokenizer(config: TrainConfig) -> "Tokenizer":
    """The pretrained model's, unless it has none. Flags that name another are refused."""
    from megatron.data.tokenizer import NullTokenizer, load_tokenizer

    if (name := config.checkpoint.pretrained_checkpoint) is None:
        return load_tokenizer(config.tokenizer)
    source = open_pretrained(name)
    own, rows = source.tokenizer(), source.model.vocab_rows(0)
    named = load_tokenizer(config.tokenizer) if config.tokenizer != TokenizerConfig() else None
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
    return chosen
