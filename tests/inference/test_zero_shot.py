"""WikiText and LAMBADA, against plain transformers on Megatron's padded and masked windows."""

import importlib.util
import json
import math
import re
import runpy
import subprocess
from pathlib import Path

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from megatron.config.evaluation import EvaluateConfig
from megatron.data.tokenizer.sentencepiece import SentencePieceTokenizer
from megatron.engine.engine import Engine
from megatron.inference.scoring import Scorer
from megatron.inference.zero_shot import detokenizers
from megatron.inference.zero_shot.lambada import Lambada, last_token, last_word
from megatron.inference.zero_shot.wikitext import WikiText, overlapping_windows
from tests.data.helpers import megatron, refusal, start_python, write_gpt2, write_jsonl
from tests.harness import layout, on_ranks
from tests.hf.chat_models import sentencepiece
from tests.hf.models import load, random_model

ARTICLE = (
    " \n = = Tides = = \n \n"
    " The bay 's \" spring \" tide ( 1 @,@ 500 mm ) is well @-@ known , say the ships ' crews . \n"
    " \n"
)
DETOKENIZED = (
    "\n== Tides ==\n\nThe bay's \"spring\" tide (1,500 mm) is well-known, say the ships' crews.\n\n"
)
#: Five in the heading, two line ends, and 24 in the sentence.
WORDS = 31

LEARNT = ["a cat sat on mats", "the dog ran home", "we row boats", "ice is cold"]
PASSAGES = [*LEARNT, "a cat sat on hats", "we row goats", "ice is colt", " ice is\ncold"]
LENGTH = 24


def ids_of(text):
    """What the tokenizer of `write_gpt2` gives."""
    pieces = re.findall(b"the|th|.", text.encode(), re.DOTALL)
    return [{b"th": 256, b"the": 257}.get(piece, piece[0]) for piece in pieces]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Both tasks' files, and a model that knows some passages by heart."""
    folder = tmp_path_factory.mktemp("papers")
    model = random_model("gpt2", vocab_size=259, n_positions=LENGTH, num_hidden_layers=2)
    rows = torch.tensor([(ids_of(text) + LENGTH * [258])[:LENGTH] for text in LEARNT])
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(30):
        optimizer.zero_grad()
        model(rows, labels=rows).loss.backward()
        optimizer.step()
    model.save_pretrained(folder / "model")
    write_gpt2(folder)
    (folder / "test.tokens").write_text(ARTICLE)
    write_jsonl(folder / "test.jsonl", PASSAGES)
    return folder


def tokenizer_flags(folder):
    return f"--vocab-file {folder}/vocab.json --merge-file {folder}/merges.txt"


def command(folder, flags):
    return f"evaluate --device cpu --load {folder}/model {tokenizer_flags(folder)} {flags}".split()


@pytest.fixture
def evaluate(folder, capfd):
    def figures_and_notices(task, path, flags=""):
        megatron(*command(folder, f"--json --task {task} --valid-data {folder / path} {flags}"))
        out, notices = capfd.readouterr()
        return json.loads(out), notices

    return figures_and_notices


def masked_windows(ids, length, stride):
    """A padded window at every stride. After the first, only its last `stride` targets count."""
    for start in range(0, len(ids) - 1, stride):
        window = ids[start : start + length + 1]
        mask = [n + 1 < len(window) and (not start or n >= length - stride) for n in range(length)]
        yield window + [0] * (length + 1 - len(window)), mask


@torch.no_grad()
def summed_loss(model, ids, length, stride):
    rows, masks = map(torch.tensor, zip(*masked_windows(ids, length, stride), strict=True))
    logits = model(rows[:, :-1]).logits
    return torch.nn.functional.cross_entropy(logits[masks], rows[:, 1:][masks], reduction="sum")


@torch.no_grad()
def count_correct(model, strict, length=LENGTH):
    correct = 0
    for text in PASSAGES:
        word = text.split()[-1]
        parts = ids_of(text.removesuffix(word).strip()), ids_of(f" {word}")
        context, answer = parts if strict else (ids_of(text)[:-1], ids_of(text)[-1:])
        likeliest = model(torch.tensor([(context + answer)[:-1][-length:]])).logits[0].argmax(-1)
        correct += likeliest[-len(answer) :].tolist() == answer
    return correct


@given(count=st.integers(2, 60), length=st.integers(1, 12), data=st.data())
def test_each_token_has_the_context_that_megatron_gives_it(count, length, data):
    ids, stride = list(range(count)), data.draw(st.integers(1, length))
    spans = list(overlapping_windows(ids, length, stride))
    theirs = [
        (window[0], target)
        for window, mask in masked_windows(ids, length, stride)
        for target, counts in zip(window[1:], mask, strict=True)
        if counts
    ]
    assert [(ids[0], target) for ids, scored in spans for target in ids[-scored:]] == theirs
    assert [target for _, target in theirs] == ids[1:]


@pytest.fixture(scope="module")
def harness_detokenizer():
    if not (found := importlib.util.find_spec("lm_eval")):
        pytest.skip("needs lm-evaluation-harness")
    source = Path(found.origin).parent / "tasks/wikitext/preprocess_wikitext.py"
    return runpy.run_path(source)["wikitext_detokenizer"]


MARKS = [*"()[]{}\"'=°:;.!?,sN5/\n\t\xa0", "@-@", "@,@", "@.@", "'s", "= =", "/' 5/"]


@settings(max_examples=200)
@given(st.lists(st.sampled_from(MARKS + [f" {mark} " for mark in MARKS])).map("".join))
@example(ARTICLE)
def test_the_detokenizer_is_the_one_that_the_harness_has_too(harness_detokenizer, text):
    assert detokenizers.wikitext(text) == harness_detokenizer({"page": text})


@pytest.mark.timeout(20)
def test_marks_that_are_never_closed_take_linear_time():
    text = "([{ " * 200_000 + '"' + " " * 200_000
    assert detokenizers.wikitext(text) == text


def test_the_penn_treebank_detokenizer():
    assert detokenizers.ptb(" it 's $  N and is n't N more \n ok") == " it's $1 and isn't1 more\nok"


@pytest.mark.parametrize(
    ("flags", "text", "words", "length", "stride"),
    [
        ("--seq-length 16 --overlapping-eval 5 --micro-batch-size 3", DETOKENIZED, WORDS, 16, 5),
        ("--detokenizer none", ARTICLE, WORDS, LENGTH, LENGTH),
        ("--limit 9", "\n== Tides ==\n\nThe bay", 9, LENGTH, LENGTH),
    ],
    ids=["overlapping", "as it is", "first words"],
)
def test_wikitext(folder, evaluate, flags, text, words, length, stride):
    ids = ids_of(text)
    total = summed_loss(load(folder / "model"), ids, length, stride).item()
    found, _ = evaluate("WIKITEXT103", "test.tokens", flags)
    assert (found["words"], found["tokens"]) == (words, len(ids))
    assert found["loss"] == pytest.approx(total / (len(ids) - 1), rel=1e-5)
    assert found["loss"] * found["token_ratio"] == pytest.approx(total / (words - 1), rel=1e-5)
    expected = math.exp(min(20, total / (words - 1)))
    assert found["word_perplexity"] == pytest.approx(expected, rel=1e-4)


def test_megatrons_line(folder, tmp_path, capfd):
    text = "we row boats"
    (tmp_path / "wiki").write_text(text)
    total = summed_loss(load(folder / "model"), ids_of(text), LENGTH, LENGTH).item()
    megatron(*command(folder, f"--task wikitext103 --valid-data {tmp_path}/wiki"))
    out, notices = capfd.readouterr()
    _, above, line, below = out.splitlines()
    number = r"(\d\.\d{4}E[+-]\d\d)"
    found = re.fullmatch(
        rf" validation results on WIKITEXT103 \| avg loss: {number} \| ppl: {number} \| "
        rf"adjusted ppl: {number} \| token ratio: 5\.5 \|",
        line,
    )
    expected = [total / 11, math.exp(total / 11), math.exp(total / 2)]
    assert list(map(float, found.groups())) == pytest.approx(expected, rel=1e-3)
    assert above == below == "-" * (len(line) + 1)
    assert "wiki:1 does not end with one space" in notices


def read(task, path, **flags):
    config = EvaluateConfig(load="model", task=task, valid_data=path, **flags)
    return (Lambada if task == "LAMBADA" else WikiText).read(config)


@pytest.mark.parametrize(
    ("name", "content", "notice"),
    [
        ("wiki.test.tokens", "\ufeff" + ARTICLE.replace("\n", "\r\n"), None),
        ("renamed.txt", ARTICLE, None),
        ("gptbench.wiki.test.tokens", ARTICLE, "--detokenizer ptb"),
        ("lambada.txt", ARTICLE, "--detokenizer none"),
    ],
)
def test_neither_a_files_name_nor_windows_changes_wikitext(
    name, content, notice, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    Path(name).write_bytes(content.encode())
    task = read("WIKITEXT103", Path(name))
    assert (task.text, task.words) == (DETOKENIZED, WORDS)
    assert [notice in each for each in task.notices] == [True] * bool(notice)


@pytest.mark.parametrize(
    ("content", "line"),
    [
        (ARTICLE.replace("= \n", "=\n"), 2),
        (ARTICLE.replace(". \n", ".  \n"), 4),
        (ARTICLE + "\n", 6),
        (ARTICLE.rstrip(), 4),
    ],
)
def test_white_space_that_an_editor_changed_is_named(content, line, tmp_path):
    (path := tmp_path / "text").write_text(content)
    (notice,) = read("WIKITEXT103", path, detokenizer="wikitext").notices
    assert notice.startswith(f"{path}:{line} does not end with one space and a line break")


def test_lambada(folder, evaluate):
    model = load(folder / "model")
    strict, plain = count_correct(model, strict=True), count_correct(model, strict=False)
    assert 0 < strict != plain < len(PASSAGES)
    for flags, correct in ("--strict-lambada --micro-batch-size 3", strict), ("", plain):
        found, _ = evaluate("LAMBADA", "test.jsonl", flags)
        assert (found["correct"], found["accuracy"], found["shortened"]) == (
            correct,
            correct / 8,
            0,
        )


def test_a_long_passage_loses_its_start(folder, evaluate):
    found, notices = evaluate("LAMBADA", "test.jsonl", "--strict-lambada --seq-length 11")
    assert found["correct"] == count_correct(load(folder / "model"), strict=True, length=11)
    assert found["shortened"] == 3 and "3 of 8. The longest needs --seq-length 16." in notices


def test_only_the_first_of_tied_tokens_is_correct(folder, evaluate, tmp_path):
    model = load(folder / "model")
    torch.nn.init.zeros_(model.lm_head.weight)
    model.save_pretrained(tmp_path)
    path = write_jsonl(tmp_path / "ties.jsonl", ["a \0", "a b", "a c"])
    assert evaluate("LAMBADA", path, f"--load {tmp_path}")[0]["correct"] == 1


def test_a_last_word_gets_no_start_token_or_second_space_of_its_own():
    tokenizer, text = SentencePieceTokenizer(sentencepiece(), add_bos=True), "wrap the zebra"
    ids, scored = last_word(text, tokenizer)
    assert ids == tokenizer.encode(text) == last_token(text, tokenizer).ids
    assert ids[:-scored] == tokenizer.encode("wrap the") and scored > 1


def test_passages_as_users_save_them(tmp_path):
    lines = [json.dumps({"Text": text, "id": 1}) for text in PASSAGES]
    for content in "\ufeff" + "\r\n\r\n".join(lines), "[" + ",\n".join(lines) + "]\n\n":
        (path := tmp_path / "saved.json").write_bytes(content.encode())
        assert [each.text for each in read("LAMBADA", path).passages] == PASSAGES
    assert len(read("LAMBADA", path, limit=3).passages) == 3


@pytest.mark.parametrize(
    ("flags", "content", "message"),
    [
        ("--task RACE", b"", "--task is RACE, but must be one of WIKITEXT103, LAMBADA"),
        ("--tasks LAMBADA", b"", "--task LAMBADA in place of --tasks"),
        ("--task WIKITEXT103", b" word \n", "no second word"),
        ("--task WIKITEXT103", "a b".encode("utf-16"), "is not UTF-8"),
        ("--task WIKITEXT103 --overlapping-eval 25", b"a b", "25 would skip tokens"),
        ("--task LAMBADA", b"\n", "holds no passage"),
        ("--task LAMBADA", b"plain text\n", "data:1: invalid JSON"),
        ("--task LAMBADA", b'\n{"text": null}', "data:2: no text"),
        ("--task LAMBADA --strict-lambada", b'{"text": " word "}', "data:1 has no word before"),
        ("--task LAMBADA", b'{"text": "the"}', "data:1 has too few tokens"),
        ("--task LAMBADA", b'{"text": "a \\ud800"}', "data:1 is not UTF-8"),
        ("--task LAMBADA --strict-lambada --seq-length 2", b'{"text": "a bc"}', "word of 3 tokens"),
    ],
)
def test_refusals(folder, tmp_path, flags, content, message):
    (tmp_path / "data").write_bytes(content)
    assert message in refusal(*command(folder, f"{flags} --valid-data {tmp_path}/data"))


def test_a_task_without_a_file_may_be_meant_for_the_harness(folder):
    assert "write --tasks" in refusal(*command(folder, "--task lambada"))


def _figures(job, world):
    scorer, folder = Scorer(Engine(job.engines[0], world), 2), Path(job.config.pretrained).parent
    wikitext = read("WIKITEXT103", folder / "test.tokens", stride=5)
    lambada = read("LAMBADA", folder / "test.jsonl", strict_lambada=True, limit=7)
    one, other = (task.run(scorer, job.tokenizer, 17).figures for task in (wikitext, lambada))
    return one["loss"], other["correct"]


def test_any_layout_gives_the_same_figures(folder):
    model = f"--pretrained-checkpoint {folder}/model {tokenizer_flags(folder)} --vocab-size 259"
    flags = f"{model} --num-layers 2 --max-position-embeddings {LENGTH} --eval-only --eval-iters 1"
    (alone,) = on_ranks(_figures, flags)
    spread = on_ranks(_figures, flags, layout(2, 2, 2), "--sequence-parallel")
    assert spread == 8 * [pytest.approx(alone, rel=1e-5)]


@pytest.mark.slow
def test_megatrons_command(folder):
    flags = f"""
        --task LAMBADA --num-layers 2 --hidden-size 32 --num-attention-heads 4 --seq-length {LENGTH}
        --max-position-embeddings {LENGTH} --fp16 --valid-data {folder}/test.jsonl --strict-lambada
        --tokenizer-type GPT2BPETokenizer {tokenizer_flags(folder)} --load {folder}/model
        --micro-batch-size 8 --checkpoint-activations --log-interval 10 --no-load-optim
        --no-load-rng --nproc 2 --device cpu
    """
    with start_python("tasks/main.py", *flags.split(), stdout=subprocess.PIPE) as script:
        lines = script.stdout.read().splitlines()
    correct = count_correct(load(folder / "model"), strict=True)
    assert (script.returncode, len(lines)) == (0, 4)
    assert lines[2] == (
        f" validation results on LAMBADA | number correct: {correct}.0000E+00 | "
        f"total examples: 8.0000E+00 | avg accuracy: {correct / 8:.4E}"
    )
