"""The tokenizer with which transformers gives an exported model the ids that it was trained on."""

import contextlib
import json
from functools import partial

from megatron.data.chat import chat_format
from megatron.data.tokenizer import Tokenizer
from megatron.data.tokenizer.huggingface import HuggingFaceTokenizer, as_huggingface
from megatron.data.tokenizer.templates import jinja_string, map_templates
from megatron.pretrained.hf.generation_config import stop_tokens

_NEW_PAD = "<|pad|>"
_OPENING = "{%- set whole_chat %}\n"
_CLOSING = """{%+ endset %}
{%- if add_generation_prompt or messages[-1]['role'] != 'assistant' %}
    {{- whole_chat }}
{%- else %}
    ENDING
{%- endif %}"""
_THROUGH_LAST_END = """{%- set scored = namespace(length=0) %}
    {%- for end in TOKENS if end in whole_chat %}
        {%- set scored.length = [scored.length, whole_chat.rfind(end) + end | length] | max %}
    {%- endfor %}
    {{- whole_chat[:scored.length] }}"""


def with_trained_format(tokenizer: Tokenizer) -> HuggingFaceTokenizer:
    """The tokenizer with the template that post-training used: its own, or the built-in one."""
    theirs = as_huggingface(tokenizer)
    if theirs.settings.get("chat_template"):
        return theirs
    template = chat_format(tokenizer).template
    return theirs.amended({**theirs.named_tokens(), "chat_template": template}, {})


def for_scoring(tokenizer: HuggingFaceTokenizer) -> HuggingFaceTokenizer:
    """A reward model's tokenizer, with which transformers scores the answer's end token.

    transformers scores the last token that is no padding. So the template must stop at the end
    token, and the padding must be another token.
    """
    names, ends = tokenizer.named_tokens(), stop_tokens(tokenizer)
    choices = (names[key] for key in ("pad_token", "unk_token") if key in names)
    pad = next((each for each in choices if tokenizer.token_id(each) not in ends), _NEW_PAD)
    chat = chat_format(tokenizer)
    # Some templates put the end of a document after the end of the last turn.
    others = sorted(chat.stop_tokens - {tokenizer.eod, chat.end_token})
    ending = partial(_ending_at, [tokenizer.token(n) for n in (chat.end_token, *others)], names)
    template = map_templates(ending, tokenizer.settings["chat_template"])
    return tokenizer.amended({**names, "pad_token": pad, "chat_template": template}, {pad: True})


def splits_as_qwen(tokenizer: Tokenizer) -> bool:
    """Whether it has the rule for words that `AutoTokenizer` imposes on every Qwen2 model."""
    from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

    rules = as_huggingface(tokenizer).full_definition().get("pre_tokenizer")
    return json.dumps(PRETOKENIZE_REGEX) in json.dumps(rules)


def _ending_at(ends: list[str], names: dict[str, str], template: str) -> str:
    """The template, cut after its last end token. If it writes none, `ends[0]` is added."""
    if template.startswith(_OPENING):
        return template
    if _writes_end(template, names, ends[0]):
        ending = _THROUGH_LAST_END.replace("TOKENS", f"[{', '.join(map(jinja_string, ends))}]")
    else:
        ending = f"{{{{- whole_chat.rstrip() ~ {jinja_string(ends[0])} }}}}"
    body = template.removesuffix("\n")  # Jinja drops it only at the very end.
    return _OPENING + body + _CLOSING.replace("ENDING", ending)


def _writes_end(template: str, names: dict[str, str], end: str) -> bool:
    from transformers.utils.chat_template_utils import render_jinja_template

    answer = "Probe"
    chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": answer}]
    with contextlib.suppress(Exception):  # A template is a program, and may want other content.
        (text,), _ = render_jinja_template([chat], chat_template=template, **names)
        return answer not in text or end in text.partition(answer)[2]
    return True
