import numpy as np
import pytest

from megatron.data.indexed import IndexedDataset, write_dataset
from megatron.data.tokenizer import NullTokenizer
from tests.data.helpers import (
    documents_of,
    files_of,
    megatron,
    refusal,
    start_python,
    write_jsonl,
)


@pytest.fixture
def output(tmp_path):
    return tmp_path / "merged"


@pytest.fixture
def command(output):
    return "merge", "--output-prefix", output


@pytest.fixture
def pair(tmp_path):
    write_dataset(tmp_path / "a", [[1, 2], [3]])
    write_dataset(tmp_path / "b", [[4]])
    return tmp_path / "a", tmp_path / "b"


@pytest.fixture
def preprocess(tmp_path):
    texts = [" ".join(map(str, range(length))) for length in range(1, 20)]
    corpus = write_jsonl(tmp_path / "ids.jsonl", texts)
    words = "preprocess", "--input", corpus, "--vocab-size", 50, "--append-eod", "--output-prefix"
    return lambda name, *flags: megatron(*words, tmp_path / name, *flags)


def make_shards(preprocess, total, *, but=()):
    for number in set(range(total)) - set(but):
        preprocess("shards/corpus", "--shard", f"{number}/{total}")


@pytest.mark.parametrize("total", [1, 3, 25])
def test_shards_merge_into_the_bytes_of_a_serial_run(command, preprocess, tmp_path, output, total):
    preprocess("serial")
    make_shards(preprocess, total)
    megatron(*command, "--datasets", tmp_path / "shards/corpus-*")
    assert files_of(output) == files_of(tmp_path / "serial_text_document")


def test_missing_or_stale_shard_is_refused(command, preprocess, tmp_path):
    """Pitfall: false success."""
    make_shards(preprocess, 4, but=[2])
    assert "other input or settings: 2." in refusal(*command, "--input", tmp_path / "shards")
    preprocess("shards/corpus", "--shard", "2/4", "--vocab-size", 60)
    assert "other input or settings: 2." in refusal(*command, "--input", tmp_path / "shards")


def test_corpus_is_not_merged_twice(command, preprocess, tmp_path):
    make_shards(preprocess, 2)
    pattern = tmp_path / "shards/*"
    assert "are the same shard" in refusal(*command, "--datasets", pattern, pattern)
    make_shards(preprocess, 3)
    assert "in 2 shards and in 3" in refusal(*command, "--datasets", pattern)


def test_shell_expanded_glob_names_each_dataset_once(command, pair, tmp_path, output):
    megatron(*command, "--datasets", *sorted(tmp_path.iterdir()))
    assert documents_of(output) == [[1, 2], [3], [4]]


def test_datasets_keep_the_order_given(pair, output):
    words = "--datasets", *pair[::-1], "--output-prefix", output, "--merge", "serial"
    with start_python("tools/merge_preprocessed_data.py", *words) as tool:
        assert tool.wait() == 0
    assert documents_of(output) == [[4], [1, 2], [3]]


@pytest.mark.usefixtures("pair")
def test_folder_goes_by_name_and_leaves_out_an_earlier_output(command, tmp_path, output):
    megatron(*command, "--input", tmp_path)
    with start_python("tools/merge_datasets.py", *command[1:], "--input", tmp_path) as tool:
        assert tool.wait() == 0
    assert documents_of(output) == [[1, 2], [3], [4]]


def test_only_the_first_rank_of_a_distributed_merge_writes(command, pair, output, monkeypatch):
    for rank, writes in ("1", False), ("0", True):
        monkeypatch.setenv("RANK", rank)
        megatron(*command, "--datasets", *pair, "--merge", "distributed", "--local_rank", rank)
        assert output.with_suffix(".idx").exists() == writes


def test_16_and_32_bit_ids_widen(command, tmp_path, output):
    """Pitfall: integer width."""
    write_dataset(tmp_path / "a", [[65535]], np.uint16)
    write_dataset(tmp_path / "b", [[65536], [7]], np.int32)
    megatron(*command, "--input", tmp_path)
    assert documents_of(output) == [[65535], [65536], [7]]
    assert IndexedDataset(output).tokens.dtype == np.int32


def test_different_tokenizers_are_refused(command, tmp_path):
    """Pitfall: data/tokenizer mismatch."""
    for size in (10, 11):
        write_dataset(tmp_path / f"v{size}", [[1]], tokenizer=NullTokenizer(size).description())
    assert "made with different tokenizers" in refusal(*command, "--input", tmp_path)


def test_mistakes_write_nothing(command, pair, tmp_path, output):
    assert "add --datasets" in refusal(*command)
    assert "no dataset matches" in refusal(*command, "--input", tmp_path / "absent")
    assert "one of the inputs" in refusal("merge", "--datasets", *pair, "--output-prefix", pair[0])
    write_dataset(tmp_path / "empty", [])
    assert "have no tokens" in refusal(*command, "--datasets", tmp_path / "empty")
    pair[1].with_suffix(".idx").unlink()
    assert "b.idx: No such file" in refusal(*command, "--input", tmp_path)
    assert not list(tmp_path.glob(f"{output.name}*"))
    assert documents_of(pair[0]) == [[1, 2], [3]]
