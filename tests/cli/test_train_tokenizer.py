import tracemalloc
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron.config.tokenizer import TokenizerConfig
from megatron.data.tokenizer import load_tokenizer
from megatron.data.tokenizer.training import sample_passages
from tests.data.helpers import megatron, real_text, refusal, write_jsonl

FORMATS = ["sentencepiece", "gpt2"]


def command(corpus, prefix, kind, size=700):
    files = "--input", corpus, "--output-prefix", prefix
    return "train-tokenizer", *files, "--output-format", kind, "--vocab-size", size


def train(corpus, prefix, kind, *flags):
    megatron(*command(corpus, prefix, kind), *flags)
    if kind == "gpt2":
        vocabulary, merges = Path(f"{prefix}-vocab.json"), Path(f"{prefix}-merges.txt")
        return load_tokenizer(TokenizerConfig(vocab_file=vocabulary, merge_file=merges))
    return load_tokenizer(
        TokenizerConfig(
            tokenizer_type="GPTSentencePieceTokenizer", tokenizer_model=f"{prefix}.model"
        )
    )


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("corpus") / "text.jsonl", real_text())


@pytest.fixture(scope="module", params=FORMATS)
def trained(request, corpus):
    return train(corpus, corpus.parent / "new/v1.0", request.param)


def test_it_has_the_size_asked_for_and_compresses_its_corpus(trained):
    assert trained.vocab_size == 700
    tokens = sum(map(len, trained.encode_arrays(real_text())))
    assert tokens < sum(map(len, real_text())) / 2


# SentencePiece writes a space as U+2581, so that one character comes back as a space.
@given(st.text(st.characters(codec="utf-8", exclude_characters="▁") | st.sampled_from(" \n\r\t")))
def test_any_text_round_trips(trained, text):
    assert trained.decode(trained.encode(text)) == text


def test_gpt2_merges_the_most_frequent_pairs_first(tmp_path):
    corpus = write_jsonl(tmp_path / "a.jsonl", [*["qz\n" * 300] * 200, *real_text()])
    train(corpus, tmp_path / "t", "gpt2")
    lines = (tmp_path / "t-merges.txt").read_text(encoding="utf-8").splitlines()
    assert lines[:2] == ["#version: 0.2", "q z"]
    assert len(lines) == 1 + 700 - 256 - 1


@pytest.mark.parametrize("kind", FORMATS)
def test_seed_fixes_the_result(corpus, tmp_path, kind):
    first, again, other = (
        train(corpus, tmp_path / name, kind, "--sample-size", 30_000, "--seed", seed).files()
        for name, seed in zip("abc", (1, 1, 2), strict=True)
    )
    assert first == again != other


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize(
    ("texts", "message"),
    [(["too little text"], "not for --vocab-size 700"), ([" ", ""], "the input has no text")],
)
def test_too_little_text_writes_nothing(tmp_path, capfd, kind, texts, message):
    corpus = write_jsonl(tmp_path / "a.jsonl", texts)
    assert message in refusal(*command(corpus, tmp_path / "t", kind))
    assert list(tmp_path.iterdir()) == [corpus]
    assert capfd.readouterr().err == ""


def test_more_characters_than_ids(tmp_path):
    corpus = write_jsonl(tmp_path / "a.jsonl", ["".join(map(chr, range(0x4E00, 0x5200)))])
    assert "leaves no room" in refusal(*command(corpus, tmp_path / "t", "sentencepiece"))


def test_bad_lines_are_named_or_counted(corpus, tmp_path, capsys):
    damaged = tmp_path / "a.jsonl"
    damaged.write_bytes(b"{\n" + corpus.read_bytes())
    words = command(damaged, tmp_path / "t", "gpt2")
    assert "a.jsonl:1: invalid JSON" in refusal(*words)
    megatron(*words, "--skip-bad-lines")
    assert capsys.readouterr().out.endswith("skipped 1: 1 invalid JSON\n")


def test_sample_is_even_over_the_corpus_and_is_all_that_is_held():
    """Pitfall: unbounded memory."""
    passages = (str(number // 5000) * 1000 for number in range(20_000))
    tracemalloc.start()
    sample = sample_passages(passages, 1_000_000, seed=0)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(sample) == 1000 and peak < 2_000_000
    quarters = Counter(passage[0] for passage in sample)
    assert all(200 < quarters[quarter] < 300 for quarter in "0123")
