"""Reads the folder that Hugging Face's `save_pretrained` writes, from disk or from the Hub."""

from pathlib import Path

from megatron.config.errors import UserError
from megatron.data.files import JSON, read_json_object, read_text
from megatron.data.hub import locate
from megatron.data.tokenizer import gpt2
from megatron.data.tokenizer.huggingface import DEFINITION_FILE, HuggingFaceTokenizer

_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "config.json")
_BPE_FILES = ("vocab.json", "merges.txt")
_CHAT_TEMPLATE = "chat_template.jinja"
TOKENIZER_FILES = DEFINITION_FILE, *_BPE_FILES, *_SETTINGS, _CHAT_TEMPLATE
_CARRIED = "bos_token", "pad_token", "unk_token", "chat_template"
_MATCH_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def load_pretrained(name: str, extra_ids: int) -> HuggingFaceTokenizer:
    """`name` is a folder, the tokenizer.json in one, or a repository on the Hub."""
    return read_pretrained(locate(name, TOKENIZER_FILES, has_definition), extra_ids)


def has_definition(folder: Path) -> bool:
    return (folder / DEFINITION_FILE).exists() or all((folder / f).exists() for f in _BPE_FILES)


def read_pretrained(path: Path, extra_ids: int = 0) -> HuggingFaceTokenizer:
    folder = path if path.is_dir() else path.parent
    definition = _read_definition(path)
    settings: dict[str, JSON] = {}
    for file in reversed(_SETTINGS):
        if (folder / file).exists():
            settings |= {k: v for k, v in read_json_object(folder / file).items() if v is not None}
    _add_listed_tokens(definition, settings)
    eod = _end_token(settings, folder)
    _make_special(definition, eod)
    if (folder / _CHAT_TEMPLATE).exists():
        settings["chat_template"] = read_text(folder / _CHAT_TEMPLATE)
    values = ((name, settings[name]) for name in _CARRIED if name in settings)
    carried = {k: v.get("content") if isinstance(v, dict) else v for k, v in values}
    return HuggingFaceTokenizer(definition, path, eod=eod, extra_ids=extra_ids, settings=carried)


def _read_definition(path: Path) -> dict[str, JSON]:
    if not path.is_dir():
        return read_json_object(path)
    if (path / DEFINITION_FILE).exists():
        return read_json_object(path / DEFINITION_FILE)
    if all((path / file).exists() for file in _BPE_FILES):
        return gpt2.read_definition(*(path / file for file in _BPE_FILES))
    raise UserError(
        f"{path} has neither {DEFINITION_FILE} nor {' and '.join(_BPE_FILES)}. For a "
        "tokenizer.model, use --tokenizer-type GPTSentencePieceTokenizer or Llama2Tokenizer."
    )


def _add_listed_tokens(definition: dict[str, JSON], settings: dict[str, JSON]) -> None:
    """tokenizer_config.json can list added tokens that tokenizer.json lacks."""
    added = definition.setdefault("added_tokens", [])
    known = {token["content"] for token in added}
    for number, token in settings.get("added_tokens_decoder", {}).items():
        if token["content"] not in known:
            options = {option: token.get(option, False) for option in _MATCH_OPTIONS}
            added.append({"id": int(number), "content": token["content"], **options})


def _make_special(definition: dict[str, JSON], token: str | int) -> None:
    """transformers reads the end token in a text as itself, listed as an added token or not."""
    match definition:
        case {"model": {"vocab": dict(vocabulary)}} if token in vocabulary:
            listed = {vocabulary[token]: {"content": token, "special": True}}
            _add_listed_tokens(definition, {"added_tokens_decoder": listed})


def _end_token(settings: dict[str, JSON], folder: Path) -> str | int:
    match settings.get("eos_token", settings.get("eos_token_id")):
        case {"content": str(token)} | str(token):
            return token
        case [int(number), *_] | int(number):
            return number
    raise UserError(
        f'{folder} names no token that ends a document. Set "eos_token" in its {_SETTINGS[0]}.'
    )
