import json

import numpy as np
import pytest

from megatron.config.errors import UserError
from megatron.config.tokenizer import TokenizerConfig
from megatron.data.indexed import write_dataset
from megatron.data.tokenizer import NullTokenizer, load_tokenizer
from tests.data import oracle
from tests.data.helpers import (
    SEED,
    SEQ_LENGTH,
    TAG,
    documents_of,
    open_data,
    read,
    write_gpt2,
    write_source,
)


def test_named_groups(tmp_path):
    web, code = write_source(tmp_path, 0), write_source(tmp_path, 1)
    corpus = open_data(
        train_weighted_split_paths=(f"all: 3 0:0.5 {web}, 1 0:0.75 {code}",),
        valid_weighted_split_paths=(f"web: 1 0.5:1 {web}", f"code: 1 0.75:1 {code}"),
        train=80,
        valid=16,
        test=16,
    )
    web, code = documents_of(web), documents_of(code)
    expected = oracle.blend([web[:20], code[:30]], [3, 1], 80, SEQ_LENGTH, SEED)
    assert read(corpus.train, 0, 80) == expected
    assert {name: read(stream, 0, 16) for name, stream in corpus.valid.items()} == {
        "web": oracle.samples(web[20:], 16, SEQ_LENGTH, SEED)[:16],
        "code": oracle.samples(code[30:], 16, SEQ_LENGTH, SEED)[:16],
    }
    assert corpus.test == {}


def test_one_path_for_each_split(tmp_path):
    splits = enumerate(("train", "valid", "test"))
    paths = {f"{split}_data_path": (str(write_source(tmp_path, tag)),) for tag, split in splits}
    corpus = open_data(**paths, train=8, valid=8, test=8)
    for tag, stream in enumerate([corpus.train, corpus.valid["valid"], corpus.test["test"]]):
        assert (stream.read(np.arange(8)) // TAG == tag).all()


def test_summary_names_sizes_epochs_and_missing_splits(tmp_path):
    corpus = open_data(write_source(tmp_path, 0), split="1,1,0", train=66, valid=11, test=4)
    assert corpus.describe()[:-1] == [
        "train: 66 samples from source0 (132 tokens, 2.00 epochs)",
        "valid: 11 samples from source0 (132 tokens, 0.33 epochs)",
        "test: no documents, so it is skipped",
    ]
    assert corpus.test == {}


def test_source_too_small_for_validation_is_left_out_of_it(tmp_path):
    words = 1, write_source(tmp_path, 0), 1, write_source(tmp_path, 1, [50])
    corpus = open_data(*words, split="9,1", train=8, valid=8)
    assert (corpus.valid["valid"].read(np.arange(8)) < TAG).all()
    assert any("1 more have no documents here" in line for line in corpus.describe())


def test_misspelt_prefix_is_refused_before_any_index_is_built(tmp_path):
    with pytest.raises(UserError, match=r"misspelt\.idx: No such file"):
        open_data(
            train_data_path=(str(write_source(tmp_path, 0)),),
            test_data_path=(str(tmp_path / "misspelt"),),
            data_cache_path=tmp_path / "cache",
            train=8,
            test=8,
        )
    assert not (tmp_path / "cache").exists()


def test_run_without_training_data_is_refused(tmp_path):
    with pytest.raises(UserError, match="Add --data-path PREFIX, or --mock-data"):
        open_data(train=8)
    with pytest.raises(UserError, match="no documents are left to train on"):
        open_data(valid_data_path=(str(write_source(tmp_path, 0)),), train=8, valid=8)


@pytest.mark.parametrize("stray", [101, 500, -1])
def test_one_id_beyond_the_vocabulary_is_refused_when_read(tmp_path, stray):
    """Pitfall: data/tokenizer mismatch. No layout is involved: the model never sees the id."""
    tokens = np.full(20_000, 100)
    tokens[300] = stray
    write_dataset(tmp_path / "data", [tokens], np.int32)
    stream = open_data(tmp_path / "data", train=1, tokenizer=NullTokenizer(101)).train
    with pytest.raises(UserError, match=rf"data\.bin holds token id {stray}, .* 0 to 100\."):
        read(stream, 0, len(stream))


def test_data_of_a_larger_vocabulary_is_refused_at_start(tmp_path):
    """Pitfall: data/tokenizer mismatch."""
    with pytest.raises(UserError, match="holds token id 101"):
        open_data(write_source(tmp_path, 0), train=1, tokenizer=NullTokenizer(101))


def test_fingerprint_catches_permuted_ids(tmp_path):
    """Pitfall: data/tokenizer mismatch."""
    vocabulary, merges = write_gpt2(tmp_path)
    config = TokenizerConfig(vocab_file=vocabulary, merge_file=merges)
    original, ids = load_tokenizer(config), json.loads(vocabulary.read_text())
    vocabulary.write_text(json.dumps(ids | {"a": ids["b"], "b": ids["a"]}))
    permuted = load_tokenizer(config)
    prefix = tmp_path / "data"
    write_dataset(prefix, [range(5)], tokenizer=original.description())

    def first_sample(tokenizer):
        return read(open_data(prefix, train=1, tokenizer=tokenizer).train, 0, 1)

    assert first_sample(original) == first_sample(NullTokenizer(259)) == [[0, 1, 2, 3, 4]]
    for other in (permuted, NullTokenizer(300)):
        with pytest.raises(UserError, match="was made with another tokenizer"):
            first_sample(other)
    prefix.with_suffix(".meta.json").unlink()
    assert first_sample(permuted) == [[0, 1, 2, 3, 4]]


@pytest.mark.parametrize("vocab_size", [2, 101])
def test_mock_data_uses_every_id_and_no_other(vocab_size):
    tokenizer = NullTokenizer(vocab_size)
    stream = open_data(mock_data=True, train=200, seq_length=32, tokenizer=tokenizer).train
    assert np.unique(stream.read(np.arange(200))).tolist() == list(range(vocab_size))


def test_mock_sample_depends_only_on_seed_split_and_number():
    corpus = open_data(mock_data=True, train=20, valid=20)
    samples = read(corpus.train, 5, 20)
    assert read(open_data(mock_data=True, train=99).train, 0, 20)[5:] == samples
    assert read(corpus.valid["valid"], 5, 20) != samples
    assert read(open_data(mock_data=True, train=20, seed=1).train, 5, 20) != samples
