"""Tokenizers, opened from flags or from beside a checkpoint."""

from pathlib import Path

from megatron.config.errors import UserError, describe
from megatron.config.tokenizer import TokenizerConfig
from megatron.data.files import JSON, read_json_object
from megatron.data.tokenizer import gpt2
from megatron.data.tokenizer.base import DESCRIPTION_VERSION, GENERATION_FILE, Tokenizer
from megatron.data.tokenizer.huggingface import DEFINITION_FILE, SETTINGS_FILE, HuggingFaceTokenizer
from megatron.data.tokenizer.null import NullTokenizer
from megatron.data.tokenizer.pretrained import load_pretrained
from megatron.data.tokenizer.sentencepiece import MODEL_FILE, SentencePieceTokenizer
from megatron.data.tokenizer.templates import read_template, with_template

__all__ = ["FILE_NAMES", "NullTokenizer", "Tokenizer", "load_saved_tokenizer", "load_tokenizer"]

#: The names of all the files that a tokenizer may save.
FILE_NAMES = DEFINITION_FILE, SETTINGS_FILE, MODEL_FILE, GENERATION_FILE


def load_tokenizer(config: TokenizerConfig) -> Tokenizer:
    config.require_inputs()
    try:
        tokenizer = _from_flags(config)
    except OSError as error:
        raise UserError(f"{describe(error)}. Check the paths of {config.chosen_type}.") from None
    if config.chat_template is None:
        return tokenizer
    return with_template(tokenizer, read_template(config.chat_template))


def load_saved_tokenizer(folder: Path, description: dict[str, JSON]) -> Tokenizer:
    """Reopen what `Tokenizer.save` wrote."""
    if description["version"] > DESCRIPTION_VERSION:
        raise UserError(f"a newer megatron3d saved the tokenizer in {folder}. Upgrade to read it.")
    try:
        tokenizer = _from_description(folder, description)
    except OSError as error:
        raise UserError(f"{describe(error)}. Restore the tokenizer's files.") from None
    if tokenizer.fingerprint != description["fingerprint"]:
        raise UserError(f"the tokenizer in {folder} changed after it was saved. Restore its files.")
    if (folder / GENERATION_FILE).exists():
        tokenizer.generation = read_json_object(folder / GENERATION_FILE)
    return tokenizer


def _from_flags(config: TokenizerConfig) -> Tokenizer:
    match config.chosen_type:
        case "NullTokenizer":
            assert config.vocab_size
            return NullTokenizer(config.vocab_size)
        case "GPT2BPETokenizer":
            assert config.vocab_file and config.merge_file
            definition = gpt2.read_definition(config.vocab_file, config.merge_file)
            return HuggingFaceTokenizer(definition, config.vocab_file, eod=gpt2.END_OF_TEXT)
        case "GPTSentencePieceTokenizer" | "Llama2Tokenizer":
            return SentencePieceTokenizer(Path(str(config.tokenizer_model)), add_bos=False)
        case "HuggingFaceTokenizer":
            return load_pretrained(str(config.tokenizer_model), config.vocab_extra_ids)
        case "PretrainedFromHF":
            return load_pretrained(str(config.tokenizer_name_or_path), config.vocab_extra_ids)


def _from_description(folder: Path, description: dict[str, JSON]) -> Tokenizer:
    match description["kind"]:
        case NullTokenizer.kind:
            return NullTokenizer(description["vocab_size"])
        case SentencePieceTokenizer.kind:
            return SentencePieceTokenizer(folder / MODEL_FILE, add_bos=description["add_bos"])
        case _:
            path = folder / DEFINITION_FILE
            eod, extra_ids = description["eod"], description["extra_ids"]
            beside = folder / SETTINGS_FILE
            settings = read_json_object(beside) if beside.exists() else None
            saved = HuggingFaceTokenizer(
                read_json_object(path), path, eod=eod, extra_ids=extra_ids, settings=settings
            )
            return saved.with_model_from(folder).fitted(description["vocab_size"])
