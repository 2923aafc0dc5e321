import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from megatron import _native
from megatron.config.errors import UserError
from megatron.data.indexed import write_dataset
from megatron.data.order import Epochs, count_samples
from tests.data import oracle
from tests.data.helpers import SEED, SEQ_LENGTH, numbered, open_data, read, write_source

seeds = st.integers(0, 2**32 - 1)


@given(st.lists(st.integers(0, 700), min_size=1, max_size=3), seeds)
def test_shuffles_are_numpys_draw_for_draw(sizes, seed):
    reference, bits = np.random.RandomState(seed), np.random.MT19937()
    bits.state = reference.get_state(legacy=False)
    for size in sizes:
        expected, values = np.arange(size), np.arange(size, dtype=np.uint32)
        reference.shuffle(expected)
        _native.shuffle(values, bits.capsule)
        assert values.tolist() == expected.tolist()


@given(
    lengths=st.lists(st.integers(0, 30), min_size=1, max_size=20).filter(any),
    target=st.integers(1, 60),
    seq_length=st.integers(1, 20),
    seed=seeds,
)
def test_order_is_megatrons(tmp_path_factory, lengths, target, seq_length, seed):
    prefix = write_source(tmp_path_factory.mktemp("order"), 0, lengths)
    stream = open_data(prefix, train=target, seq_length=seq_length, seed=seed).train
    expected = oracle.samples(numbered(lengths), target, seq_length, seed)
    assert read(stream, 0, len(stream)) == expected


@given(st.tuples(*[st.integers(1, 9)] * 3))
def test_each_split_has_its_own_documents_and_order(tmp_path_factory, shares):
    lengths = range(1, 41)
    prefix = write_source(tmp_path_factory.mktemp("splits"), 0, lengths)
    bounds = oracle.split_bounds(shares, len(lengths))
    assume(bounds == sorted(set(bounds)))
    corpus = open_data(prefix, split=",".join(map(str, shares)), train=50, valid=20, test=9)
    streams = (corpus.train, 50), (corpus.valid["valid"], 20), (corpus.test["test"], 9)
    for number, (stream, target) in enumerate(streams):
        documents = numbered(lengths)[bounds[number] : bounds[number + 1]]
        assert read(stream, 0, len(stream)) == oracle.samples(documents, target, SEQ_LENGTH, SEED)


@given(st.integers(1, 10**12), st.integers(1, 10**14), st.integers(1, 10**6))
def test_epochs_are_the_fewest_that_cover(samples, tokens, seq_length):
    count = Epochs.covering(samples, tokens, seq_length, 0.95).count
    assert count_samples((count - 1) * tokens, seq_length) < samples
    assert count_samples(count * tokens, seq_length) >= samples


def test_last_epoch_is_separate_below_95_percent():
    assert Epochs.covering(100 + 94, 1001, 10, 0.95) == Epochs(2, True)
    assert Epochs.covering(100 + 95, 1001, 10, 0.95) == Epochs(2, False)


def test_last_epoch_can_give_one_sample_more_than_the_first():
    """Megatron aborts here."""
    assert (count_samples(19, 10), count_samples(38, 10)) == (1, 3)
    assert Epochs.covering(3, 19, 10, 0.95) == Epochs(2, False)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16", "uint16", "int32", "int64"])
def test_every_token_type_gives_the_same_samples(tmp_path, dtype):
    documents = numbered([5, 40, 2, 30])
    write_dataset(tmp_path / "data", documents, dtype)
    samples = open_data(tmp_path / "data", train=18).train.read(np.arange(18))
    assert samples.dtype == np.int64
    assert samples.tolist() == oracle.samples(documents, 18, SEQ_LENGTH, SEED)[:18]


def test_index_past_32_bits_is_refused_before_it_is_built(tmp_path):
    with pytest.raises(UserError, match=r"source0 would need .* epochs .* less weight"):
        open_data(write_source(tmp_path, 0), train=2**32)
