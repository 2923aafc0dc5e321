"""Reads the folder that Hugging Face's `save_pretrained` writes, from disk or from the Hub."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from megatron.config.errors import UserError
from megatron.data.files import JSON, read_json_object, read_text
from megatron.data.hub import is_local, knows_about, locate, refuse_pointer
from megatron.data.tokenizer import gpt2
from megatron.data.tokenizer.definitions import add_tokens, make_special, split_as_llama
from megatron.data.tokenizer.huggingface import DEFINITION_FILE, SETTINGS_FILE, HuggingFaceTokenizer
from megatron.data.tokenizer.sentencepiece import MODEL_FILE

TEMPLATE_FILE, _MORE_TEMPLATES = "chat_template.jinja", "additional_chat_templates"
_CONFIG, _TOKEN_NAMES, _ADDED = "config.json", "special_tokens_map.json", "added_tokens.json"
_BPE_FILES = ("vocab.json", "merges.txt")
#: The files that may describe a tokenizer, beside its vocabulary.
SIDE_FILES = SETTINGS_FILE, _TOKEN_NAMES, _ADDED, TEMPLATE_FILE
_FILES = DEFINITION_FILE, MODEL_FILE, *_BPE_FILES, *SIDE_FILES, _CONFIG, f"{_MORE_TEMPLATES}/*"
#: In these families transformers follows tokenizer.json, whatever class the settings name.
_READ_AS_WRITTEN = "mistral", "phi3"
_TOKEN_LISTS = "additional_special_tokens", "extra_special_tokens"


def load_pretrained(name: str, extra_ids: int = 0) -> HuggingFaceTokenizer:
    """Open the tokenizer of a folder, of a tokenizer.json, or of a repository on the Hub."""
    return read_pretrained(locate_tokenizer(name), extra_ids)


def locate_tokenizer(name: str, needed: Sequence[str] = (), optional: Sequence[str] = ()) -> Path:
    """The local folder with the tokenizer's files, and with the named others that the model has."""

    def is_whole(folder: Path) -> bool:
        definition = () if has_definition(folder) else (DEFINITION_FILE,)
        return knows_about(folder, [*definition, SETTINGS_FILE, TEMPLATE_FILE, *needed])

    folder = locate(name, [*_FILES, *needed, *optional], is_whole)
    if not is_local(name) and not knows_about(folder, [SETTINGS_FILE]):
        raise UserError(
            f"the cached copy of {name} lacks {SETTINGS_FILE}, and the Hugging Face Hub did not "
            "supply it. Run the command once where the Hub can be reached, or give a folder."
        )
    return folder


def has_definition(folder: Path) -> bool:
    choices = [DEFINITION_FILE], [MODEL_FILE], _BPE_FILES
    return any(all((folder / file).exists() for file in files) for files in choices)


def read_pretrained(path: Path, extra_ids: int = 0) -> HuggingFaceTokenizer:
    folder = path if path.is_dir() else path.parent
    settings = _read_settings(folder)
    if not path.is_dir() or (path / DEFINITION_FILE).exists():
        refuse_pointer(file := path / DEFINITION_FILE if path.is_dir() else path)
        definition = read_json_object(file)
        is_llamas = str(settings.get("tokenizer_class")).startswith("LlamaTokenizer")
        if is_llamas and settings.get("model_type") not in _READ_AS_WRITTEN:
            split_as_llama(definition, settings)
    elif not has_definition(path):
        raise UserError(
            f"{path} has neither {DEFINITION_FILE} nor {MODEL_FILE} nor "
            f"{' and '.join(_BPE_FILES)}. Give the folder that `save_pretrained` wrote."
        )
    elif settings.keys() & {"tokenizer_class", "model_type"} or (path / MODEL_FILE).exists():
        definition, names = _converted_by_transformers(path)
        settings |= names
    else:
        definition = gpt2.read_definition(*(path / file for file in _BPE_FILES))
    try:
        add_tokens(definition, _listed_tokens(folder, settings))
        carried: dict[str, JSON] = _named_tokens(settings)
        unnamed = [_content(each) for key in _TOKEN_LISTS for each in settings.get(key, ())]
        make_special(definition, [*carried.values(), *filter(None, unnamed)])
    except (TypeError, KeyError, ValueError, AttributeError) as error:
        raise UserError(f"{folder} lists its added tokens wrongly ({error!r}). Fix that.") from None
    if template := _read_templates(folder) or settings.get("chat_template"):
        carried["chat_template"] = template
    eod = carried.get("eos_token") or _end_id(settings, folder)
    read = HuggingFaceTokenizer(definition, path, eod=eod, extra_ids=extra_ids, settings=carried)
    return read.with_model_from(folder)


def _read_settings(folder: Path) -> dict[str, JSON]:
    config, names, own = (
        {k: v for k, v in read_json_object(path).items() if v is not None} if path.exists() else {}
        for path in (folder / _CONFIG, folder / _TOKEN_NAMES, folder / SETTINGS_FILE)
    )
    wanted = "model_type", "tokenizer_class", "eos_token_id"
    config = {key: config[key] for key in wanted if key in config}
    # transformers takes the older file's word, unless the newer one lists the added tokens.
    return config | (names | own if "added_tokens_decoder" in own else own | names)


def _converted_by_transformers(folder: Path) -> tuple[JSON, dict[str, JSON]]:
    """The definition and special tokens that transformers makes without a tokenizer.json."""
    from transformers import AutoTokenizer

    try:
        theirs: JSON = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        return json.loads(theirs.backend_tokenizer.to_str()), theirs.special_tokens_map
    except Exception as error:  # Each class fails in its own way.
        raise UserError(
            f"transformers cannot make a {DEFINITION_FILE} of {folder} "
            f"({str(error).strip().partition(chr(10))[0]}). Add that file. A {MODEL_FILE} "
            "alone is read by --tokenizer-type GPTSentencePieceTokenizer or Llama2Tokenizer."
        ) from None


def _listed_tokens(folder: Path, settings: Mapping[str, JSON]) -> dict[int, JSON]:
    """The added tokens that the side files list, by id. tokenizer.json may lack them."""
    if "added_tokens_decoder" in settings or not (folder / _ADDED).exists():
        return {int(n): token for n, token in settings.get("added_tokens_decoder", {}).items()}
    return {int(n): {"content": token} for token, n in read_json_object(folder / _ADDED).items()}


def _named_tokens(settings: Mapping[str, JSON]) -> dict[str, str]:
    """The tokens that transformers hands to a chat template by name, such as `bos_token`."""
    named = {name: value for name, value in settings.items() if name.endswith("_token")}
    if isinstance(more := settings.get("extra_special_tokens"), dict):
        named |= more
    return {name: text for name, value in named.items() if (text := _content(value))}


def _content(token: JSON) -> str | None:
    match token:
        case {"content": str(text)} | str(text):
            return text
    return None


def _read_templates(folder: Path) -> JSON:
    """One template, or transformers' list of named ones."""
    files = {file.stem: file for file in sorted((folder / _MORE_TEMPLATES).glob("*.jinja"))}
    if (folder / TEMPLATE_FILE).exists():
        if not files:
            return read_text(folder / TEMPLATE_FILE)
        files["default"] = folder / TEMPLATE_FILE
    return [{"name": name, "template": read_text(file)} for name, file in files.items()]


def _end_id(settings: Mapping[str, JSON], folder: Path) -> int:
    match settings.get("eos_token_id"):
        case [int(number), *_] | int(number):
            return number
    raise UserError(
        "the tokenizer names no token that ends a document. "
        f'Set "eos_token" in {folder / SETTINGS_FILE}, or copy that file from the model.'
    )
