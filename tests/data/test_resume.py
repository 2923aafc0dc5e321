from collections import defaultdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron.config.errors import UserError
from tests.data.helpers import TAG, open_data, read, write_source


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    return [write_source(folder, tag) for tag in range(3)]


def blend(sources, weights):
    return [word for pair in zip(weights, sources, strict=False) for word in pair]


def by_source(samples):
    grouped = defaultdict(list)
    for sample in samples:
        grouped[sample[0] // TAG].append(sample)
    return grouped


def train_in_legs(sources, legs):
    """Each leg is (weights, samples planned, samples read). Returns those, and the last corpus."""
    seen, history = [], None
    for weights, planned, done in legs:
        corpus = open_data(*blend(sources, weights), train=len(seen) + planned, history=history)
        seen += read(corpus.train, len(seen), len(seen) + min(done, planned))
        history = corpus.history(len(seen))
    return seen, corpus


@pytest.mark.parametrize("weights", [[1], [3, 7]])
def test_stopping_changes_nothing(sources, weights):
    whole, _ = train_in_legs(sources, [(weights, 300, 300)])
    legs = [(weights, 300, 125), (weights, 175, 100), (weights, 75, 75)]
    assert train_in_legs(sources, legs)[0] == whole


def test_reweighting_adding_a_source_and_running_longer(sources):
    """Pitfall: layout-bound data position."""
    seen, corpus = train_in_legs(sources, [([1, 1], 60, 30), ([2, 1], 30, 15), ([2, 1, 1], 76, 76)])
    for tag, count in enumerate([15 + 10 + 38, 15 + 5 + 19, 19]):
        alone = open_data(sources[tag], train=count).train
        assert by_source(seen)[tag] == read(alone, 0, count)
    assert len(set(map(tuple, seen))) == len(seen)
    change = "  the blend changes at sample 45; sources: 2 continued, 1 new, 0 dropped"
    assert change in corpus.describe()


def test_longer_run_finishes_its_index_then_appends_another(sources):
    """Pitfall: layout-bound data position. A fresh index of more epochs has another order."""
    short = open_data(sources[0], train=100)
    first = read(short.train, 0, len(short.train))
    longer = open_data(sources[0], train=400, history=short.history(40)).train
    assert read(longer, 0, len(first)) == first
    assert read(open_data(sources[0], train=400).train, 0, len(first)) != first
    assert len(longer) >= 400


def test_appended_index_has_a_new_order(sources):
    short = open_data(sources[0], train=65)
    assert len(short.train) == 65
    longer = open_data(sources[0], train=130, history=short.history(65)).train
    assert read(longer, 65, 130) != read(longer, 0, 65)


weight_lists = st.lists(st.integers(0, 4), min_size=1, max_size=3).filter(any)
legs = st.tuples(weight_lists, st.integers(1, 150), st.integers(0, 150))


@settings(max_examples=30)
@given(st.lists(legs, min_size=2, max_size=5))
def test_any_history_replays_and_reads_each_source_without_gap_or_repeat(sources, legs):
    """Pitfall: layout-bound data position."""
    seen, corpus = train_in_legs(sources, legs)
    assert read(corpus.train, 0, len(seen)) == seen
    for record in corpus.history(len(seen))["sources"]:
        tag, position = int(record["prefix"][-1]), record["position"]
        assert len(by_source(seen)[tag]) == position
        source_alone = corpus.history(len(seen)) | {
            "consumed": 0,
            "phases": [],
            "sources": [record | {"position": 0}],
        }
        alone = open_data(sources[tag], train=1, history=source_alone).train
        assert by_source(seen)[tag] == read(alone, 0, position)


def test_same_blend_written_another_way_is_no_change(sources):
    before = open_data(3, sources[0], 7, sources[1], train=100)
    after = open_data(0.7, sources[1], 0.3, sources[0], train=100, history=before.history(33))
    assert read(after.train, 0, 100) == read(before.train, 0, 100)
    assert after.describe()[:-1] == before.describe()[:-1]


def test_data_is_recognised_at_another_path(sources, tmp_path):
    before = open_data(sources[0], train=50)
    after = open_data(write_source(tmp_path, 0), train=50, history=before.history(20))
    assert read(after.train, 20, 50) == read(before.train, 20, 50)


def test_dropped_source_is_needed_only_to_replay_it(sources, tmp_path):
    dropped = write_source(tmp_path, 7)
    history = open_data(dropped, train=50).history(20)
    write_source(tmp_path, 7, [9, 9])
    stream = open_data(sources[0], train=50, history=history).train
    assert read(stream, 20, 50) == read(open_data(sources[0], train=30).train, 0, 30)
    with pytest.raises(UserError, match="source7 has changed since"):
        read(stream, 0, 20)


def test_evaluation_keeps_the_training_position(sources):
    history = open_data(sources[0], split="1,1", train=50).history(20)
    evaluation = open_data(sources[0], split="1,1", valid=8, seq_length=7, history=history)
    assert evaluation.history(20) == history


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 5}, "Use --seed 1234, or add --finetune"),
        ({"dataloader_type": "cyclic"}, "Use --dataloader-type single"),
        ({"sample_order": "core"}, "Use --sample-order bigscience"),
        ({"split": "9,1"}, "documents 0:36 .* the checkpoint read 0:40"),
        ({"mock_data": True}, "trained on real data"),
    ],
)
def test_change_that_would_lose_the_position_is_refused(sources, change, message):
    history = open_data(sources[0], train=50).history(20)
    with pytest.raises(UserError, match=message):
        open_data(sources[0], train=50, history=history, **change)


def test_cyclic_run_keeps_its_length_and_its_blend(sources):
    before = open_data(*blend(sources, [1, 1]), train=50, dataloader_type="cyclic")
    resume = {"train": 500, "dataloader_type": "cyclic", "history": before.history(20)}
    after = open_data(*blend(sources, [1, 1]), **resume).train
    assert read(after, 0, len(after)) == read(before.train, 0, len(before.train))
    with pytest.raises(UserError, match="cyclic has no position"):
        open_data(*blend(sources, [2, 1]), **resume)
    with pytest.raises(UserError, match="Use --seq-length 4, or add --finetune"):
        open_data(*blend(sources, [1, 1]), seq_length=8, **resume)


def test_real_data_after_mock_data_starts_at_its_beginning(sources):
    history = open_data(mock_data=True, train=50).history(20)
    stream = open_data(sources[0], train=50, history=history).train
    assert read(stream, 20, 50) == read(open_data(sources[0], train=30).train, 0, 30)
    with pytest.raises(UserError, match="were --mock-data"):
        read(stream, 0, 20)


def test_newer_history_is_refused(sources):
    history = open_data(sources[0], train=50).history(20)
    with pytest.raises(UserError, match="Upgrade"):
        open_data(sources[0], train=50, history=history | {"version": history["version"] + 1})
