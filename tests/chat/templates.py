"""The real chat templates of TRL's wheel, each with a tokenizer that has its control tokens."""

import functools
import importlib.util
import json
import re
from pathlib import Path

import tokenizers

from megatron.data.chat import chat_format
from megatron.data.tokenizer.huggingface import HuggingFaceTokenizer
from tests.hf.models import transformers

FOLDER = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
SPECIAL = {"bos_token": "<s>", "eos_token": "</s>"}
_CONTROL = re.compile(r"<[^<>\s'{}~+=\\]{2,40}>|\[/?[A-Z_]{3,}\]")


def source(name):
    return (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


def engine(template, wraps=None, ordinary=()):
    """Bytes and a few merges, some across a header's end. `wraps` is like "<s> $A </s>"."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    merges = [("Ġ", "a"), ("Ċ", "Ċ"), ("a", "n"), ("e", "r")]
    vocabulary = {text: n for n, text in enumerate([*alphabet, *map("".join, merges)])}
    made = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
    made.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = tokenizers.decoders.ByteLevel()
    made.add_special_tokens(sorted({*SPECIAL.values(), *_CONTROL.findall(template)} - {*ordinary}))
    made.add_tokens(list(ordinary))
    if wraps:
        ends = [(token, made.token_to_id(token)) for token in SPECIAL.values()]
        made.post_processor = tokenizers.processors.TemplateProcessing(wraps, special_tokens=ends)
    return made


def ours(template, *options):
    settings = SPECIAL | ({"chat_template": template} if template else {})
    definition = json.loads(engine(str(template), *options).to_str())
    return HuggingFaceTokenizer(definition, Path("made"), eod="</s>", settings=settings)


def theirs(template, *options):
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=engine(template, *options), chat_template=template, **SPECIAL
    )


@functools.cache
def chat_of(name):
    return chat_format(ours(source(name)))


def answers_of(chat, rendered):
    return [
        chat.tokenizer.decode(rendered.ids[each.start : each.stop]) for each in rendered.answers
    ]
