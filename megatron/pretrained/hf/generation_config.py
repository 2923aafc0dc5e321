"""generation_config.json: where a model stops, and how it samples unless it is told otherwise."""

import contextlib
from collections.abc import Mapping
from pathlib import Path

from megatron.checkpoint.load import Checkpoint
from megatron.checkpoint.manifest import TOKENIZER_FOLDER
from megatron.config.errors import UserError
from megatron.data.chat import chat_format
from megatron.data.files import JSON, read_json_object
from megatron.data.tokenizer import NullTokenizer, Tokenizer
from megatron.data.tokenizer.base import GENERATION_FILE
from megatron.data.tokenizer.huggingface import HuggingFaceTokenizer
from megatron.data.tokenizer.sentencepiece import SentencePieceTokenizer

TOKEN_KEYS = "bos_token_id", "eos_token_id", "pad_token_id"
#: These keys describe the file, not the model.
_DROPPED = "transformers_version", "_from_model_config", "_commit_hash"


def read_generation(folder: Path, config: Mapping[str, JSON], rows: int) -> dict[str, JSON]:
    """A folder's generation settings. Without the file, the token ids come from config.json."""
    path = folder / GENERATION_FILE
    stored = read_json_object(path) if path.exists() else {k: config.get(k) for k in TOKEN_KEYS}
    kept = {k: v for k, v in stored.items() if v is not None and k not in (*_DROPPED, *TOKEN_KEYS)}
    for key in TOKEN_KEYS:
        value = stored.get(key)
        ids = [] if value is None else value if isinstance(value, list) else [value]
        if not all(type(each) is int for each in ids):
            raise UserError(f"{key} is {value!r} in {folder}. Make it an id, or a list of ids.")
        # Some published files say -1 for "none".
        if ids := [each for each in ids if 0 <= each < rows]:
            kept[key] = ids if key == "eos_token_id" else ids[0]
    return kept


def keep_generation(tokenizer: Tokenizer, loaded: Checkpoint) -> None:
    """Give a tokenizer named by flags the BOS and generation settings of a loaded checkpoint."""
    if isinstance(tokenizer, SentencePieceTokenizer):
        tokenizer.add_bos = loaded.manifest.run["tokenizer"].get("add_bos", False)
    if (path := loaded.path / TOKENIZER_FOLDER / GENERATION_FILE).exists():
        tokenizer.generation = read_json_object(path)


def stop_tokens(tokenizer: Tokenizer, *, ends_turns: bool = True) -> list[int]:
    """The ids that stop generation: a turn's end, those the model lists, and a document's end."""
    listed = tokenizer.generation.get("eos_token_id", [])
    turn = []
    if ends_turns and tokenizer.settings.get("chat_template"):
        # A template that we cannot use must not keep a model from continuing plain text.
        with contextlib.suppress(UserError):
            chat = chat_format(tokenizer)
            turn = [chat.end_token, *sorted(chat.stop_tokens)]
    return list(dict.fromkeys([*turn, *listed, tokenizer.eod]))


def exported_generation(tokenizer: Tokenizer) -> dict[str, JSON]:
    """The generation_config.json to export: the source's, with all our stop tokens."""
    stops = stop_tokens(tokenizer)
    tokens: dict[str, JSON] = {}
    if not isinstance(tokenizer, NullTokenizer):
        tokens["bos_token_id"] = next(iter(tokenizer.marks[0]), tokenizer.eod)
    if isinstance(tokenizer, HuggingFaceTokenizer):
        for name, token in tokenizer.named_tokens().items():
            if f"{name}_id" in TOKEN_KEYS and (number := tokenizer.token_id(token)) is not None:
                tokens[f"{name}_id"] = number
    return {**tokens, **tokenizer.generation, "eos_token_id": stops if stops[1:] else stops[0]}
