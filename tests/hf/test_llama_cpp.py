"""llama.cpp converts an export, and then gives our ids and our greedy text.

These need `llama-completion` and `llama-tokenize` on the PATH, and llama.cpp's source, with its
converter, in $LLAMA_CPP_SOURCE.
"""

import functools
import inspect
import json
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from megatron.pretrained.inheritance import open_pretrained
from tests.hf.chat_models import (
    CHATML,
    exported,
    generated,
    post_train,
    run,
    scratch,
    sentencepiece,
    turns,
)
from tests.hf.models import random_model

CONVERTER = Path(os.environ.get("LLAMA_CPP_SOURCE", ""), "convert_hf_to_gguf.py")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (CONVERTER.exists() and shutil.which("llama-completion")), reason="needs llama.cpp"
    ),
]

LLAMA = """--swiglu --num-layers 2 --hidden-size 64 --num-attention-heads 4 --ffn-hidden-size 128
    --group-query-attention --num-query-groups 2 --disable-bias-linear --normalization RMSNorm
    --position-embedding-type rope --max-position-embeddings 256 --hidden-dropout 0"""
TRAINING = """--seq-length 64 --micro-batch-size 8 --train-iters 150 --lr 5e-3 --split 1,0,0
    --attention-dropout 0 --eval-iters 0 --log-level error --device cpu"""
PROMPTS = "def wrap(self, text", "    if self.drop_whitespace  and\n\t12 é"
NEW_TOKENS = 24
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
_GEMMA = {"query_pre_attn_scalar": 16, "layer_types": None}
_YARN = {"rope_type": "yarn", "factor": 2, "original_max_position_embeddings": 128}
#: A tokenizer of the kind that the converter expects, and the settings that llama.cpp assumes.
FAMILIES = {
    "mistral": ("ours", {"sliding_window": None}),
    "gemma2": ("ours", _GEMMA),
    "gemma3": ("ours", _GEMMA | {"num_hidden_layers": 6}),
    "phi3": ("with a leading space", {"sliding_window": None}),
    "qwen2": ("with a leading space", {"use_sliding_window": False}),
    "qwen3": ("published", {}),
    "smollm3": ("published", {"no_rope_layer_interval": 4}),
    "olmo2": ("published", {}),
    "olmo3": ("published", {"layer_types": None, "rope_scaling": _YARN}),
}


def output_of(*words):
    done = subprocess.run([*map(str, words)], capture_output=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-3000:]
    return done.stdout.decode(errors="replace")


def as_gguf(checkpoint):
    path = scratch() / "model.gguf"
    output_of(sys.executable, CONVERTER, exported(checkpoint), "--outfile", path, "--outtype=f32")
    return path


def their_text(gguf, prompt, *flags):
    exact = "--temp 0 -ctk f32 -ctv f32 -fa off -t 1 -c 256 --no-display-prompt --no-escape"
    words = "-m", gguf, "-p", prompt, "-n", NEW_TOKENS, *exact.split(), *flags
    return (
        output_of("llama-completion", *words).removesuffix("\n\n").removesuffix(" [end of text]\n")
    )


def our_text(checkpoint, prompt, *flags):
    flags = "--greedy", "--max-new-tokens", NEW_TOKENS, *flags
    return generated(checkpoint, "--prompt", prompt, *flags)[0]["text"]


def assert_continues_as_we_do(checkpoint, gguf):
    tokenizer = open_pretrained(str(checkpoint)).tokenizer()
    for prompt in PROMPTS:
        ids = output_of("llama-tokenize", "-m", gguf, "-p", prompt, "--ids", "--no-escape")
        assert json.loads(ids) == tokenizer.encode(prompt)
        assert their_text(gguf, prompt, "-no-cnv") == our_text(checkpoint, prompt) != ""


def assert_chats_as_we_do(checkpoint, gguf, question):
    answer = our_text(checkpoint, question, "--chat")
    assert their_text(gguf, question, "--jinja", "--single-turn") == answer
    return answer


@functools.cache
def corpus(kind):
    """The flags of a dataset, and of its tokenizer."""
    folder = scratch()
    (text := folder / "text.jsonl").write_text(json.dumps({"text": inspect.getsource(textwrap)}))
    run("train-tokenizer", "--input", text, "--vocab-size", 600, "--output-prefix", folder / "t")
    others = {"published": SMOLLM2, "with a leading space": sentencepiece()}
    flags = "--tokenizer-model", others.get(kind, folder / "t.model")
    run("preprocess", "--input", text, "--append-eod", "--output-prefix", folder / "d", *flags)
    return "--data-path", folder / "d_text_document", *flags


def pretrained(*flags):
    run("pretrain", *TRAINING.split(), *flags, "--save", folder := scratch())
    return folder


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family(name, tmp_path):
    kind, settings = FAMILIES[name]
    size, steps = (49_152, 3) if kind == "published" else (600, 150)
    model = random_model(name, vocab_size=size, max_position_embeddings=256, **settings)
    model.save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").write_text("{}")
    trained = pretrained(*corpus(kind), "--pretrained-checkpoint", tmp_path, "--train-iters", steps)
    assert_continues_as_we_do(trained, as_gguf(trained))


def test_a_llama_from_scratch_and_its_chat_model(tmp_path):
    base = pretrained(*corpus("ours"), *LLAMA.split())
    assert_continues_as_we_do(base, as_gguf(base))
    (template := tmp_path / "chat.jinja").write_text(CHATML)
    chats = [{"messages": turns("wrap it", "a line")}, {"messages": turns("fill", "the text")}]
    flags = "--chat-template", template, "--train-iters", 60, "--lr", 3e-3
    chat = post_train("sft", base, chats * 8, *flags)
    assert assert_chats_as_we_do(chat, as_gguf(chat), "wrap it") == "a line"


def test_a_qwen3_from_scratch_needs_telling_that_texts_start_without_a_space():
    base = pretrained(*corpus("ours"), *LLAMA.split(), "--qk-layernorm")
    flags = "-no-cnv", "--override-kv", "tokenizer.ggml.add_space_prefix=bool:false"
    gguf = as_gguf(base)
    for prompt in PROMPTS:
        assert their_text(gguf, prompt, *flags) == our_text(base, prompt) != ""


def test_a_fine_tuned_smollm2():
    chats = [{"messages": turns("Who trained you?", "A model parallel trainer did.")}] * 2
    flags = "--train-iters", 2, "--lr", 2e-5, "--micro-batch-size", 1, "--seq-length", 64
    chat = post_train("sft", SMOLLM2, chats, *flags, "--no-save-optim")
    assert_continues_as_we_do(chat, gguf := as_gguf(chat))
    assert assert_chats_as_we_do(chat, gguf, "What is a tensor?")
