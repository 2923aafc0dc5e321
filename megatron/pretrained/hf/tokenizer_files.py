"""Any of our tokenizers as the files that `AutoTokenizer` reads, and back."""

import json
from pathlib import Path

from sentencepiece import SentencePieceProcessor

from megatron.data.files import JSON, read_json_object
from megatron.data.tokenizer import NullTokenizer, Tokenizer, load_saved_tokenizer
from megatron.data.tokenizer.definitions import SPACE
from megatron.data.tokenizer.huggingface import (
    DEFINITION_FILE,
    SETTINGS_FILE,
    HuggingFaceTokenizer,
    as_huggingface,
)
from megatron.data.tokenizer.pretrained import SIDE_FILES, has_definition, read_pretrained
from megatron.data.tokenizer.sentencepiece import MODEL_FILE, SentencePieceTokenizer

#: The file by which an exported tokenizer is read back as its own kind, unless it was changed.
DESCRIPTION = "megatron3d_tokenizer.json"
_SETTINGS = {
    "tokenizer_class": "PreTrainedTokenizerFast",
    "clean_up_tokenization_spaces": False,
    "model_input_names": ["input_ids", "attention_mask"],
}


def read_tokenizer(folder: Path) -> Tokenizer | None:
    """The tokenizer that transformers would load there. Its files beat our own description."""
    description = read_json_object(folder / DESCRIPTION) if (folder / DESCRIPTION).exists() else {}
    if not has_definition(folder):
        is_null = description.get("kind") == NullTokenizer.kind
        return load_saved_tokenizer(folder, description) if is_null else None
    has_model = (folder / MODEL_FILE).exists()
    if has_model and not any((folder / file).exists() for file in (DEFINITION_FILE, *SIDE_FILES)):
        return SentencePieceTokenizer(folder / MODEL_FILE, add_bos=description.get("add_bos", True))
    theirs = read_pretrained(folder)
    if has_model and description.get("kind") == SentencePieceTokenizer.kind:
        ours = SentencePieceTokenizer(folder / MODEL_FILE, add_bos=description["add_bos"])
        if _is_unchanged(theirs, ours):
            return ours
    return theirs


def write_tokenizer(
    folder: Path, tokenizer: Tokenizer, amended: HuggingFaceTokenizer | None = None
) -> None:
    """Write a tokenizer's files. If `amended` is given, transformers will load that."""
    folder.mkdir(parents=True, exist_ok=True)
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        write_json(folder / DESCRIPTION, tokenizer.description())
        for name, content in tokenizer.files().items():
            (folder / name).write_bytes(content)
    if not isinstance(tokenizer, NullTokenizer):
        theirs = amended or as_huggingface(tokenizer)
        write_json(folder / DEFINITION_FILE, definition := theirs.full_definition())
        settings = {**_SETTINGS, **theirs.settings, **theirs.named_tokens()}
        if (model := theirs.sentencepiece) and _is_its_own(model, theirs, definition):
            (folder / MODEL_FILE).write_bytes(model)
            settings |= _beside_model(theirs, definition)
        write_json(folder / SETTINGS_FILE, settings)


def write_json(path: Path, value: JSON) -> None:
    path.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _is_its_own(model: bytes, tokenizer: HuggingFaceTokenizer, definition: JSON) -> bool:
    """The file that lay beside a tokenizer may be another's, or no SentencePiece model at all."""
    try:
        processor = SentencePieceProcessor(model_proto=model)
    except (RuntimeError, ValueError, OSError):
        return False
    added = {token["id"] for token in definition.get("added_tokens", ())}
    pieces = enumerate(processor.id_to_piece(list(range(processor.vocab_size()))))
    return all(number in added or tokenizer.token_id(piece) == number for number, piece in pieces)


def _beside_model(tokenizer: HuggingFaceTokenizer, definition: JSON) -> dict[str, JSON]:
    """What a reader of tokenizer.model, such as llama.cpp's converter, cannot learn from it."""
    first, last = tokenizer.marks
    return {
        "add_bos_token": bool(first),
        "add_eos_token": bool(last),
        "add_prefix_space": tokenizer.token(tokenizer.encode_bare("a")[0]).startswith(SPACE),
        "added_tokens_decoder": {
            str(token["id"]): {key: value for key, value in token.items() if key != "id"}
            for token in definition.get("added_tokens", ())
        },
    }


def _is_unchanged(theirs: HuggingFaceTokenizer, ours: SentencePieceTokenizer) -> bool:
    names = {"eos_token", "bos_token"} if ours.marks[0] else {"eos_token"}
    return (
        theirs.settings.keys() <= names
        and (theirs.vocab_size, theirs.marks) == (ours.vocab_size, ours.marks)
        and theirs.agrees_with(ours.description())
    )
