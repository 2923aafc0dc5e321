"""Reads the folder that Hugging Face's `save_pretrained` writes, from disk or from the Hub."""

from pathlib import Path

from megatron.config.errors import UserError
from megatron.data.files import JSON, read_json_object
from megatron.data.tokenizer import gpt2
from megatron.data.tokenizer.huggingface import DEFINITION_FILE, HuggingFaceTokenizer

_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "config.json")
_BPE_FILES = ("vocab.json", "merges.txt")
_MATCH_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def load_pretrained(name: str, extra_ids: int) -> HuggingFaceTokenizer:
    """`name` is a folder, the tokenizer.json in one, or a repository on the Hub."""
    path = Path(name) if _is_local(name) else _download(name)
    folder = path if path.is_dir() else path.parent
    definition = _read_definition(path)
    settings: dict[str, JSON] = {}
    for file in reversed(_SETTINGS):
        if (folder / file).exists():
            settings |= {k: v for k, v in read_json_object(folder / file).items() if v is not None}
    _add_listed_tokens(definition, settings)
    eod = _end_token(settings, folder)
    _make_special(definition, eod)
    return HuggingFaceTokenizer(definition, path, eod=eod, extra_ids=extra_ids)


def _is_local(name: str) -> bool:
    """A misspelt path should fail as one, not go to the network."""
    owner, *rest = name.split("/")
    return len(rest) > 1 or name.startswith((".", "~")) or Path(owner).exists()


def _download(name: str) -> Path:
    import huggingface_hub

    try:
        wanted = [DEFINITION_FILE, *_BPE_FILES, *_SETTINGS]
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=wanted))
    except Exception as error:  # What it raises depends on its version's HTTP client.
        raise UserError(
            f"{name} is not a folder here, and the Hugging Face Hub did not supply it "
            f"({type(error).__name__}). Give the folder that holds its {DEFINITION_FILE}."
        ) from None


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
