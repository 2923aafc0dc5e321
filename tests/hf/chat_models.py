"""Tiny models whose tokenizers read text, and chat templates for them."""

import functools
import inspect
import io
import json
import os
import tempfile
import textwrap
from pathlib import Path

from sentencepiece import SentencePieceTrainer

from megatron.cli import main
from megatron.data.tokenizer.sentencepiece import SentencePieceTokenizer
from megatron.pretrained.hf.tokenizer_files import DESCRIPTION, write_tokenizer
from tests.hf.models import random_model, transformers

SIZE, BOS, EOD = 400, 1, 2
CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + (m.content or '') }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}"
    "{{ '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def scratch():
    return Path(tempfile.mkdtemp(dir=os.environ["XDG_CACHE_HOME"]))


@functools.cache
def sentencepiece(dummy_prefix=True):
    lines, model = inspect.getsource(textwrap).splitlines(), io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=model,
        model_type="bpe",
        vocab_size=SIZE,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=dummy_prefix,
        minloglevel=2,
    )
    path = scratch() / "tokenizer.model"
    path.write_bytes(model.getvalue())
    return path


def base_model(family="llama", template=None, generation=None, **config):
    """A Hugging Face folder. With a template, its tokenizer has ChatML's two tokens."""
    folder, size = scratch(), SIZE + 2 * bool(template)
    write_tokenizer(folder, SentencePieceTokenizer(sentencepiece(), add_bos=True))
    if template:
        (folder / DESCRIPTION).unlink()
        theirs = tokenizer_of(folder)
        theirs.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
        theirs.chat_template = template
        theirs.save_pretrained(folder)
    longest = {"n_positions" if family == "gpt2" else "max_position_embeddings": 160}
    tokens = {"vocab_size": size, "bos_token_id": BOS, "eos_token_id": EOD}
    random_model(family, **tokens | longest | config).save_pretrained(folder)
    if generation:
        (folder / "generation_config.json").write_text(json.dumps(generation))
    return folder


def tokenizer_of(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


def run(*words):
    main(list(map(str, words)))


def post_train(command, start, records, *flags):
    folder = scratch()
    (folder / "data.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
    common = """--micro-batch-size 2 --train-iters 1 --lr 1e-3 --split 1,0,0 --eval-iters 0
        --seq-length 160 --log-level error --device cpu"""
    paths = "--data-path", folder / "data.jsonl", "--save", folder / "run"
    run(command, "--pretrained-checkpoint", start, *paths, *common.split(), *flags)
    return folder / "run"


def exported(checkpoint):
    run("convert", "--load", checkpoint, "--to-hf", folder := scratch())
    return folder


def generated(model, *flags):
    path = scratch() / "samples.jsonl"
    run("generate", "--load", model, "--genfile", path, "--device", "cpu", *flags)
    return [json.loads(line) for line in path.read_text().splitlines()]


def turns(*texts):
    roles = ["user", "assistant"] * len(texts)
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
