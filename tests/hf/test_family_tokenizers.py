"""The newer families' tokenizer folders give transformers' ids and chats, here and in an export.

Those that are not public are small ones with the published form and chat template.
"""

import json
import shutil

import pytest

from megatron import UserError
from megatron.data.chat import Conversation, Message, chat_format
from megatron.data.tokenizer.definitions import add_tokens, from_sentencepiece
from megatron.data.tokenizer.pretrained import locate_tokenizer
from megatron.pretrained.inheritance import open_pretrained
from tests.chat.templates import engine, source
from tests.hf.chat_models import (
    CHATML,
    SIZE,
    base_model,
    exported,
    generated,
    post_train,
    run,
    scratch,
    sentencepiece,
    tokenizer_of,
    turns,
)
from tests.hf.models import load, random_model, transformers

TEXTS = ["the text", " wrap  12345\n\n", "</s> a<s>b <|end|> c<|im_end|>\n", "é it's 東京", ""]
CHAT = turns("wrap", "the text", "again", "at its width")
PATCH = "<image_soft_token>"


def with_sentencepiece(folder, added, dummy_prefix, options=(), **settings):
    shutil.copy(sentencepiece(dummy_prefix), folder)
    definition = from_sentencepiece(sentencepiece(dummy_prefix).read_bytes(), add_bos=True)
    marks = dict.fromkeys(("special", *options), True)
    add_tokens(definition, {n: {"content": t} | marks for n, t in enumerate(added, SIZE)})
    settings |= {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return SIZE + len(added)


def gemma3(folder):
    names = {"pad_token": "<unk>", "mask_token": "<unk>", "image_token": PATCH}
    added = "<start_of_turn>", "<end_of_turn>", PATCH
    return with_sentencepiece(folder, added, False, tokenizer_class="GemmaTokenizer", **names) - 1


def phi3(folder):
    added = "<|system|>", "<|user|>", "<|assistant|>", "<|end|>"
    return with_sentencepiece(folder, added, True, ["rstrip"], tokenizer_class="LlamaTokenizer") + 9


def mistral(folder):
    return with_sentencepiece(folder, (), True, tokenizer_class="LlamaTokenizer", legacy=False)


def qwen(folder):
    model = json.loads(engine("").to_str())["model"]
    theirs = transformers.Qwen2Tokenizer(model["vocab"], [*map(tuple, model["merges"])])
    theirs.add_special_tokens({"eos_token": "<|im_end|>", "extra_special_tokens": ["<|im_start|>"]})
    theirs.add_tokens(["<think>", "</think>"])
    theirs.save_pretrained(folder)
    return len(theirs) + 9


def published(name):
    def write(folder):
        try:
            found = locate_tokenizer(name)
        except UserError as error:
            pytest.skip(str(error))
        for file in found.iterdir():
            if file.suffix in (".txt", ".jinja") or "token" in file.name:
                shutil.copy(file, folder)
        return json.loads((found / "config.json").read_text())["vocab_size"]

    return write


def model_with(family, write, template=None):
    rows = write(folder := scratch())
    if template:
        (folder / "chat_template.jinja").write_text(source(template))
    tokens = {"vocab_size": rows, "bos_token_id": None, "eos_token_id": None}
    random_model(family, max_position_embeddings=512, **tokens).save_pretrained(folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "write", "template"),
    [
        ("gemma3", gemma3, "gemma3"),
        ("phi3", phi3, "phi3"),
        ("mistral", mistral, "mistral"),
        ("qwen2", qwen, "qwen2_5"),
        ("qwen3", qwen, "qwen3"),
        ("olmo2", published("allenai/OLMo-2-0425-1B-Instruct"), None),
        ("smollm3", published("HuggingFaceTB/SmolLM3-3B"), None),
    ],
)
def test_import_chat_and_export(family, write, template, capsys):
    start = model_with(family, write, template)
    trained = post_train("sft", start, [{"messages": CHAT}] * 2, "--seq-length", 512)
    capsys.readouterr()
    folder = exported(trained)
    assert "AutoTokenizer" not in capsys.readouterr().err
    theirs = tokenizer_of(start)
    for each in (open_pretrained(str(model)).tokenizer() for model in (start, trained, folder)):
        assert each.encode_batch(TEXTS) == theirs(TEXTS).input_ids
    again = tokenizer_of(folder)
    assert again(TEXTS).input_ids == theirs(TEXTS).input_ids
    assert again.special_tokens_map == theirs.special_tokens_map
    assert (folder / "tokenizer.model").exists() == (start / "tokenizer.model").exists()

    prompt = again.apply_chat_template(CHAT[:1], add_generation_prompt=True, return_tensors="pt")
    asked = theirs.apply_chat_template(CHAT[:1], add_generation_prompt=True).input_ids
    assert prompt.input_ids.tolist() == [asked]
    answer = load(folder).generate(**prompt, do_sample=False, max_new_tokens=6)[0, len(asked) :]
    (row,) = generated(trained, "--chat", "--greedy", "--max-new-tokens", 6, "--prompt", "wrap")
    assert row["ids"] == answer.tolist()

    chat = chat_format(open_pretrained(str(trained)).tokenizer())
    _, answers, *_ = rendered = chat.render(Conversation([Message(**turn) for turn in CHAT]))
    stops = json.loads((folder / "generation_config.json").read_text())["eos_token_id"]
    for span, turn in zip(answers, CHAT[1::2], strict=True):
        assert turn["content"] in theirs.decode(ids := rendered.ids[span.start : span.stop])
        assert ids[-1] in (stops if isinstance(stops, list) else [stops])


@pytest.mark.parametrize(("family", "write"), [("phi3", phi3), ("mistral", mistral)])
def test_some_families_ignore_the_class_of_llamas_tokenizer(family, write):
    folder = model_with(family, write)
    ours = open_pretrained(str(folder)).tokenizer()
    assert ours.encode_batch(TEXTS) == tokenizer_of(folder)(TEXTS).input_ids


def test_gemmas_image_token_has_no_row_until_a_later_token_needs_one(tmp_path):
    start, rows = model_with("gemma3", gemma3), SIZE + 2
    (text := tmp_path / "text.jsonl").write_text(json.dumps({"text": "wrap the text " * 20}))
    run(
        "preprocess", "--input", text, "--output-prefix", tmp_path / "d", "--tokenizer-model", start
    )
    flags = f"""--data-path {tmp_path}/d_text_document --seq-length 8 --micro-batch-size 1 --lr 0
        --train-iters 1 --split 1,0,0 --eval-iters 0 --log-level error --device cpu"""
    run("pretrain", "--pretrained-checkpoint", start, "--save", tmp_path / "run", *flags.split())
    model = open_pretrained(str(tmp_path / "run"))
    assert model.shapes["embedding.words"][0] == model.tokenizer().vocab_size == rows
    assert max(model.tokenizer().encode(PATCH)) < SIZE

    (template := tmp_path / "chat.jinja").write_text(CHATML)
    chat = post_train("sft", start, [{"messages": CHAT}] * 2, "--chat-template", template)
    grown = open_pretrained(str(chat)).tokenizer()
    assert grown.encode_bare(f"{PATCH}<|im_start|>") == [rows, rows + 1]
    assert grown.agrees_with(model.tokenizer().description())


def test_qwen2_with_another_tokenizer_is_exported_with_a_warning(tmp_path, capsys):
    run("convert", "--from-hf", base_model("qwen2"), "--save", tmp_path)
    folder, ids = exported(tmp_path), open_pretrained(str(tmp_path)).tokenizer().encode(TEXTS[1])
    assert "PreTrainedTokenizerFast.from_pretrained" in capsys.readouterr().err
    assert transformers.PreTrainedTokenizerFast.from_pretrained(folder).encode(TEXTS[1]) == ids
