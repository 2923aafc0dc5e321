"""A new sequence length repeats no token, and skips next to none. Every token here differs."""

import itertools
from collections import Counter
from typing import get_args

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron.config.data import SampleOrder
from tests.data.helpers import TAG, open_data, read, write_source

TOKENS = 264  # in each source


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    return [write_source(folder, tag) for tag in range(3)]


def inputs(samples):
    return [token for sample in samples for token in sample[:-1]]


def words(sources, weights):
    """A blend. A number in place of the weights takes so many sources by their size."""
    if isinstance(weights, int):
        return sources[:weights]
    return [word for pair in zip(weights, sources, strict=False) for word in pair]


def train_in_stages(sources, stages, order="bigscience", stops=()):
    """A stage is (length, weights, samples planned, samples read). It also resumes at `stops`."""
    seen, history = [], None
    for length, weights, planned, done in stages:
        flags = {"seq_length": length, "train": len(seen) + planned, "sample_order": order}
        end = len(seen) + min(done, planned)
        for stop in [*sorted(stop for stop in stops if len(seen) < stop < end), end]:
            corpus = open_data(*words(sources, weights), history=history, **flags)
            seen += read(corpus.train, len(seen), stop)
            history = corpus.history(stop)
    return seen, corpus


blends = st.integers(1, 3) | st.lists(st.integers(0, 3), min_size=1, max_size=3).filter(any)
orders = st.sampled_from(get_args(SampleOrder))


def stages(most):
    stage = st.tuples(st.integers(1, 12), blends, st.integers(1, most), st.integers(0, most))
    return st.lists(stage, min_size=2, max_size=4)


@settings(max_examples=25)
@given(stages(20), orders)
def test_no_token_comes_again_before_its_epoch_is_used_up(sources, stages, order):
    # No stage plans for more than an epoch, since Megatron would shuffle several together.
    seen, _ = train_in_stages(sources, stages, order)
    may_skip = sum(length for length, *_ in stages)
    for tag in range(3):
        served = [token for token in inputs(seen) if token // TAG == tag]
        first_epoch = served[: TOKENS - may_skip]
        assert len(set(first_epoch)) == len(first_epoch)


@settings(max_examples=25)
@given(st.lists(st.integers(1, 12), min_size=2, max_size=4), st.integers(1, 500), st.randoms())
def test_several_epochs_are_used_up_together(sources, lengths, planned, random):
    """Megatron shuffles epochs together, so each token comes once for each of them."""
    history = open_data(sources[0], seq_length=lengths[0], train=planned).history(0)
    (epochs,) = history["sources"][0]["indexes"]
    count = epochs["count"] - epochs["separate_last"]
    left, stages = count * TOKENS - 1, []
    for number, length in enumerate(lengths, start=1):
        whole = left // length
        done = whole if number == len(lengths) else random.randint(0, max(whole - 1, 0))
        done = done if stages else min(done, planned)
        stages.append((length, 1, max(done, 1) if stages else planned, done))
        left = (whole - done) * length
    times = Counter(inputs(train_in_stages(sources, stages)[0]))
    assert max(times.values()) <= count
    assert count * TOKENS - times.total() <= sum(lengths)


@settings(max_examples=20)
@given(stages(150), orders, st.lists(st.integers(1, 300), max_size=3))
def test_resuming_changes_nothing_and_the_past_replays(sources, stages, order, stops):
    seen, corpus = train_in_stages(sources, stages, order)
    assert train_in_stages(sources, stages, order, stops)[0] == seen
    start = 0
    for _, alike in itertools.groupby(seen, len):
        samples = list(alike)
        assert read(corpus.train, start, start := start + len(samples)) == samples


def test_the_remainder_is_the_unread_text_in_its_order_cut_anew(tmp_path):
    source = [write_source(tmp_path, 0, [401])]
    seen, _ = train_in_stages(source, [(4, 1, 100, 30), (10, 1, 28, 28)])
    text = np.setdiff1d(np.arange(400), inputs(seen[:30])).reshape(28, 10)
    assert sorted(seen[30:]) == np.hstack([text, text[:, -1:] + 1]).tolist() != seen[30:]


def test_a_length_that_divides_the_old_one_leaves_no_gaps(tmp_path):
    source = [write_source(tmp_path, 0, [401])]
    seen, _ = train_in_stages(source, [(8, 1, 50, 20), (4, 1, 9, 9), (2, 1, 102, 102)])
    assert all(sample == [*range(sample[0], sample[-1] + 1)] for sample in seen)
    assert sorted(inputs(seen)) == [*range(400)]


def test_a_last_epoch_that_has_begun_is_finished_and_the_next_is_new(sources):
    seen, corpus = train_in_stages(sources, [(4, 1, 150, 140), (8, 1, 61, 61)])
    assert max(Counter(inputs(seen[: 140 + 28])).values()) == 3
    assert len(set(inputs(seen[140 + 28 : -1]))) == 32 * 8
    assert "3.97 epochs" in corpus.describe()[0]


def test_a_source_that_is_named_twice_keeps_its_place_when_one_mention_goes(sources):
    twice = [sources[0], sources[0]]
    stages = [(4, [1, 3], 40, 40), (6, [1], 30, 30)]
    assert train_in_stages(twice, stages, stops=[50])[0] == train_in_stages(twice, stages)[0]


def test_data_that_has_moved_is_replayed_from_its_new_place(sources, tmp_path):
    old = write_source(tmp_path, 0)
    seen, corpus = train_in_stages([old], [(4, 1, 20, 20), (8, 1, 5, 5)])
    write_source(tmp_path, 0, [9])
    moved = open_data(sources[0], seq_length=8, train=30, history=corpus.history(25)).history(30)
    assert read(open_data(sources[1], train=40, history=moved).train, 0, 20) == seen[:20]


def test_the_summary_names_the_change(sources):
    _, corpus = train_in_stages(sources, [(4, [1, 1], 40, 20), (8, [1, 0, 1], 9, 9)])
    change, gaps = corpus.describe()[3:5]
    assert change.endswith("length changes at sample 20; sources: 1 continued, 1 new, 1 dropped")
    assert "joins unread samples of 4 tokens" in gaps


def test_a_history_of_version_2_goes_on_at_any_length(sources):
    history = open_data(sources[0], train=50).history(20)
    (record,) = history["sources"]
    stored = {name: record[name] for name in record.keys() - {"seq_length", "continues"}}
    for length in 4, 8:
        old, new = (
            open_data(sources[0], train=50, seq_length=length, history=each).train
            for each in (history | {"version": 2, "sources": [stored]}, history)
        )
        assert read(old, 20, 50) == read(new, 20, 50)
