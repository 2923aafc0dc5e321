"""--chat-template: gives a tokenizer another chat template, and the tokens that it writes."""

import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from megatron.config.errors import UserError, describe
from megatron.data.files import JSON, read_text
from megatron.data.hub import is_local
from megatron.data.tokenizer.base import Tokenizer
from megatron.data.tokenizer.huggingface import HuggingFaceTokenizer, as_huggingface
from megatron.data.tokenizer.null import NullTokenizer
from megatron.data.tokenizer.pretrained import load_pretrained

_BAR = "|\N{FULLWIDTH VERTICAL LINE}"
#: How control tokens are spelt: <|im_end|>, <|turn>, <turn|>, <end_of_turn>, </s> and <eos>.
_CONTROL_TOKEN = re.compile(
    rf"<[{_BAR}][^\s<>{{}}'\"\\{_BAR}]{{1,64}}[{_BAR}]?>|<\w{{1,64}}\|>"
    r"|<(?:start|begin|end)_of_\w{1,64}>|</?s>|<[be]os>"
)
#: Some templates put a role's token together, as in '<|' + role + '|>'.
_OPEN_TOKEN = re.compile(r"<\|(['\"]|\{\{)")
_ROLE_TOKENS = "<|system|> <|user|> <|assistant|> <|tool|>"


class Template(NamedTuple):
    """A chat template, with the tokens that a tokenizer needs for it."""

    #: Jinja, or transformers' list of named templates.
    source: JSON
    #: The tokens that it writes, and whether each is a control token.
    tokens: Mapping[str, bool]


def read_template(name: str) -> Template:
    """Read --chat-template: a Jinja file, a Hugging Face folder or JSON file, or a Hub name."""
    path = Path(name)
    try:
        if path.is_file() and path.suffix.lower() == ".json":
            return template_of(load_pretrained(str(path.parent.resolve())), name)
        is_file = is_local(name) or path.suffix.lower() in (".jinja", ".jinja2", ".j2")
        if path.is_dir() or not is_file:
            return template_of(load_pretrained(name), name)
        source = read_text(path)
    except OSError as error:
        raise UserError(f"{describe(error)}. Check --chat-template.") from None
    if "messages" not in source:
        raise UserError(f"{name} is no chat template: it never reads `messages`. Give a Jinja one.")
    return Template(source, dict.fromkeys(_CONTROL_TOKEN.findall(_spelt_out(source)), True))


def template_of(model: Tokenizer, name: str) -> Template:
    """Another model's template, with the end token and the other added tokens that it uses."""
    if not (source := model.settings.get("chat_template")):
        raise UserError(
            f"{name} has no chat template. Give --chat-template a chat model or a file."
        )
    assert isinstance(model, HuggingFaceTokenizer)
    # The first token stays that of the model that is trained, which has learnt to lean on it.
    named = {k: v for k, v in model.named_tokens().items() if k != "bos_token"}

    def pinned(jinja: str) -> str:
        used = (key for key in named if re.search(rf"\b{re.escape(key)}\b", jinja))
        lines = (f"{{% set {key} = {jinja_string(named[key])} %}}\n" for key in used)
        return "".join(line for line in lines if line not in jinja) + jinja

    source = map_templates(pinned, source)
    text = _spelt_out(
        source if isinstance(source, str) else " ".join(t["template"] for t in source)
    )
    added = {each["content"]: each["special"] for each in model.full_definition()["added_tokens"]}
    used = {token: added[token] for token in added if token.strip() and token in text}
    # Runs of spaces and other plain words are the other vocabulary's, not the format's.
    return Template(source, {t: special for t, special in used.items() if special or t[0] in "<["})


def with_template(tokenizer: Tokenizer, template: Template) -> HuggingFaceTokenizer:
    """A copy of the tokenizer with this template. New tokens get ids after the old ones."""
    if isinstance(tokenizer, NullTokenizer):
        raise UserError("--chat-template needs a tokenizer of text, but this one's text is ids.")
    plain = as_huggingface(tokenizer)
    names = plain.named_tokens()
    if "bos_token" in json.dumps(template.source):
        # Without a first token of its own, a document starts after the end of another.
        names.setdefault("bos_token", names["eos_token"])
    return plain.amended({**names, "chat_template": template.source}, template.tokens)


def map_templates(change: Callable[[str], str], source: JSON) -> JSON:
    """Changes a template, or each in a list of named ones."""
    if isinstance(source, str):
        return change(source)
    return [each | {"template": change(each["template"])} for each in source]


def jinja_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _spelt_out(source: str) -> str:
    return f"{source} {_ROLE_TOKENS}" if _OPEN_TOKEN.search(source) else source
