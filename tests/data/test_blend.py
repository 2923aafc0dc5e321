from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron.config.errors import UserError
from megatron.data.blend import Blend, normalize
from tests.data import oracle
from tests.data.helpers import SEED, SEQ_LENGTH, TAG, documents_of, open_data, read, write_source

weight_lists = st.lists(st.integers(1, 10) | st.floats(0.001, 100), min_size=1, max_size=6)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    return [write_source(folder, tag, range(1, 8 + 3 * tag)) for tag in range(6)]


def tags(samples):
    return Counter(sample[0] // TAG for sample in samples)


@given(weight_lists, st.integers(1, 2100))
def test_items_are_dealt_as_megatron_deals_them(weights, length):
    blend = Blend(normalize(weights))
    expected = oracle.deal(oracle.normalized(weights), length)
    backwards = np.arange(length)[::-1]
    assert list(map(tuple, blend.locate(backwards)[::-1].tolist())) == expected
    counts = Counter(source for source, _ in expected)
    assert blend.taken(length) == [counts[source] for source in range(len(weights))]


@settings(max_examples=25)
@given(weight_lists, st.integers(1, 150))
def test_blended_samples_are_megatrons(sources, weights, target):
    words = [word for pair in zip(weights, sources, strict=False) for word in pair]
    documents = [documents_of(prefix) for prefix in sources[: len(weights)]]
    expected = oracle.blend(documents, weights, target, SEQ_LENGTH, SEED)
    assert read(open_data(*words, train=target).train, 0, target) == expected


def test_lone_prefix_gets_the_margin_only_if_it_has_a_weight(sources):
    one_epoch = len(open_data(sources[0], train=1).train)
    assert len(open_data(sources[0], train=one_epoch).train) == one_epoch
    assert len(open_data(1, sources[0], train=one_epoch).train) > one_epoch


def test_very_uneven_weights_are_met_and_repeats_are_reported(sources):
    """Pitfall: blend edge case."""
    corpus = open_data(0.999, sources[0], 0.001, sources[1], train=5000)
    assert tags(read(corpus.train, 0, len(corpus.train))) == {0: 4995, 1: 5}
    summary = "\n".join(corpus.describe())
    assert f"99.90% {sources[0]} (28 tokens, {4995 * SEQ_LENGTH / 28:.2f} epochs)" in summary


@given(weight_lists, st.integers(1, 3000))
def test_no_source_is_asked_for_more_than_its_index_holds(weights, length):
    """Pitfall: blend edge case."""
    shares = normalize(weights)
    taken = Blend(shares).taken(length)
    assert sum(taken) == length
    assert (taken <= np.ceil(length * np.array(shares) * 1.005)).all()


def test_zero_weight_is_never_drawn(sources):
    """Pitfall: blend edge case."""
    stream = open_data(0, sources[0], 1, sources[1], 1, sources[2], train=200).train
    assert tags(read(stream, 0, len(stream))) == {1: 100, 2: 100}


def test_300_sources_shorter_than_a_sequence(tmp_path):
    """Pitfall: blend edge case."""
    weights = [1 + tag % 7 for tag in range(300)]
    words = [w for tag in range(300) for w in (weights[tag], write_source(tmp_path, tag, [3]))]
    corpus = open_data(*words, train=3000, data_cache_path=tmp_path / "cache")
    counts = tags(read(corpus.train, 0, len(corpus.train)))
    assert all(abs(counts[tag] - 3000 * weights[tag] / sum(weights)) < 1.5 for tag in range(300))
    assert "  and 296 more, of which 296 repeat" in corpus.describe()


def test_source_without_tokens_fails_at_start(tmp_path, sources):
    """Pitfall: blend edge case."""
    with pytest.raises(UserError, match="source9 has no tokens to train on"):
        open_data(1, sources[0], 1, write_source(tmp_path, 9, [0, 0]), train=10)


def test_prefixes_without_weights_are_blended_by_size(tmp_path):
    prefixes = write_source(tmp_path, 0, [100]), write_source(tmp_path, 1, [150, 150])
    assert tags(read(open_data(*prefixes, train=80).train, 0, 80)) == {0: 20, 1: 60}
