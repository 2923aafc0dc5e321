"""No command replaces a different result unless asked to, and a merge doubles no corpus."""

import os
import shutil

import numpy as np
import pytest

from megatron.config.errors import UserError
from megatron.data.indexed import IndexedWriter, write_dataset
from tests.data.helpers import documents_of, megatron, real_text, refusal, write_jsonl

TEXTS = [f"{n} {n + 1}" for n in range(100)]


def snapshot(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def preprocess(corpus, prefix):
    return "preprocess", "--input", corpus, "--vocab-size", 200, "--output-prefix", prefix


def shard(corpus, prefix, total):
    for number in range(total):
        megatron(*preprocess(corpus, prefix), "--shard", f"{number}/{total}")


@pytest.fixture
def corpus(tmp_path):
    return write_jsonl(tmp_path / "ids.jsonl", TEXTS)


@pytest.mark.parametrize(
    ("command", "change"),
    [
        ("preprocess --input ids.jsonl --vocab-size 200 --output-prefix out/a", "--append-eod"),
        (
            "preprocess --input ids.jsonl --vocab-size 200 --output-prefix out/a --shard 0/2",
            "--append-eod",
        ),
        ("merge --datasets one --output-prefix out/a", "--datasets one two"),
        (
            "train-tokenizer --input text.jsonl --vocab-size 400 --output-prefix out/a",
            "--vocab-size 401",
        ),
        (
            "train-tokenizer --input text.jsonl --vocab-size 300 --output-prefix out/a "
            "--output-format gpt2",
            "--vocab-size 301",
        ),
        ("schedule --micro-batches 1 --output out/a.svg", "--micro-batches 2"),
        ("schedule --micro-batches 1 --output out/a.pdf", "--micro-batches 2"),
    ],
)
@pytest.mark.usefixtures("corpus")
def test_another_result_is_kept_unless_the_user_asks(command, change, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "text.jsonl", real_text()[:40])
    write_dataset(tmp_path / "one", [[1]])
    write_dataset(tmp_path / "two", [[2]])
    megatron(*command.split())
    first = snapshot(tmp_path / "out")
    megatron(*command.split())
    assert "add --overwrite" in refusal(*command.split(), *change.split())
    assert snapshot(tmp_path / "out") == first
    megatron(*command.split(), *change.split(), "--overwrite")
    second = snapshot(tmp_path / "out")
    assert second != first and second.keys() == first.keys()


def test_a_report_of_the_doctor_is_kept(tmp_path):
    (tmp_path / "report").write_text("{}")
    assert "add --overwrite" in refusal("doctor", "--report", tmp_path / "report")
    assert (tmp_path / "report").read_text() == "{}"


def test_a_long_job_is_refused_at_its_start(tmp_path):
    write_dataset(tmp_path / "a", [[1]])
    with IndexedWriter(tmp_path / "a", np.uint16) as writer, pytest.raises(UserError, match="kept"):
        writer.add(np.zeros(1 << 20, np.uint16), [1 << 20])


def test_shards_of_a_touched_input_are_the_same_result(corpus, tmp_path):
    shard(corpus, tmp_path / "out/a", 2)
    os.utime(corpus, (0, 0))
    shard(corpus, tmp_path / "out/a", 2)
    megatron("merge", "--input", tmp_path / "out", "--output-prefix", tmp_path / "merged")
    assert len(documents_of(tmp_path / "merged")) == len(TEXTS)


@pytest.mark.parametrize(
    "again",
    ["three shards", "edited", "edited and serial", "other name", "serial", "merged", "copied"],
)
def test_a_corpus_that_is_there_twice_is_refused(corpus, tmp_path, again):
    folder = tmp_path / "out"
    shard(corpus, folder / "a", 2)
    os.utime(corpus, (0, 0))
    if "edited" in again:
        write_jsonl(corpus, TEXTS[1:])
    match again:
        case "three shards" | "edited":
            shard(corpus, folder / "a", 3)
        case "other name":
            shard(corpus, folder / "b", 3)
        case "serial" | "edited and serial":
            megatron(*preprocess(corpus, folder / ("b" if again == "serial" else "a")))
        case "merged":
            megatron("merge", "--input", folder, "--output-prefix", folder / "all")
        case "copied":
            for ending in ".bin", ".idx":
                shutil.copy(next(folder.glob(f"*{ending}")), folder / f"copy{ending}")
    for inputs in ("--input", folder), ("--datasets", *sorted(folder.iterdir())):
        assert "the same" in refusal("merge", *inputs, "--output-prefix", tmp_path / "merged")
    assert not list(tmp_path.glob("merged*"))


def test_what_only_starts_alike_or_is_named_twice_is_merged(tmp_path):
    write_dataset(tmp_path / "in/a", [[1, 2], [3]])
    write_dataset(tmp_path / "in/b", [[1, 2], [4]])
    megatron("merge", "--input", tmp_path / "in", "--output-prefix", tmp_path / "both")
    assert documents_of(tmp_path / "both") == [[1, 2], [3], [1, 2], [4]]
    megatron("merge", "--datasets", *[tmp_path / "in/a"] * 2, "--output-prefix", tmp_path / "twice")
    assert documents_of(tmp_path / "twice") == [[1, 2], [3]] * 2
