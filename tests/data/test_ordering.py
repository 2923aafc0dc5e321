"""The other sample orders, and how a foreign run's is found. test_core_order.py has `core`."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron.config.errors import UserError
from megatron.data.foreign import sample_order_of
from tests.data import oracle
from tests.data.helpers import SEED, SEQ_LENGTH, TAG, documents_of, open_data, read, write_source

BIGSCIENCE = {"codecarbon_dir": None, "kill_switch_path": None, "mmap_warmup": False}
OLD_LEGACY = {"mmap_warmup": False}
LEGACY = OLD_LEGACY | {"data_cache_path": None}
CORE_4 = {"data_cache_path": None}
CORE_5 = CORE_4 | {"mock_data": False}
CORE_7 = CORE_5 | {"num_dataset_builder_threads": 1}
CORE_11 = CORE_7 | {"rerun_mode": "disabled"}
CORE_10 = CORE_11 | {"renormalize_blend_weights": False}
CORE_20 = CORE_11 | {"mid_level_dataset_surplus": 0.005, "fim_data": False, "fim_rate": 0.5}
BLEND, CYCLIC = {"data_path": ["3", "a", "7", "b"]}, {"dataloader_type": "cyclic"}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    return [write_source(folder, tag, range(1, 12 + 3 * tag)) for tag in range(3)]


@settings(max_examples=40)
@given(
    st.sampled_from(["legacy", "core-0.10"]),
    st.lists(st.integers(1, 10), min_size=1, max_size=3),
    st.integers(1, 150),
)
def test_earlier_orders_part_the_last_epoch_below_80_percent(sources, order, weights, target):
    words = [word for pair in zip(weights, sources, strict=False) for word in pair]
    documents = [documents_of(prefix) for prefix in sources[: len(weights)]]
    expected = oracle.blend(documents, weights, target, SEQ_LENGTH, SEED, 0.8)
    assert read(open_data(*words, train=target, sample_order=order).train, 0, target) == expected


@pytest.mark.parametrize(("order", "epochs"), [("bigscience", 1), ("legacy", 2), ("core", 1)])
def test_only_legacy_gives_a_lone_weighted_split_path_a_surplus(sources, order, epochs):
    corpus = open_data(train_data_path=("1", str(sources[0])), train=16, sample_order=order)
    assert len(corpus.train) == 16 * epochs


def test_blend_by_size_goes_past_its_epoch_and_takes_weights_later(sources):
    first = open_data(*sources[:2], train=100, sample_order="core")
    assert "38.10%" in "".join(first.describe())  # The sources have 16 and 26 samples.
    seen = read(first.train, 0, 42)
    assert len({tuple(sample) for sample in seen}) == 42
    later = open_data(1, sources[0], 1, sources[1], train=100, history=first.history(42)).train
    assert read(later, 0, 42) == seen
    assert [sample[0] // TAG for sample in read(later, 42, 100)] == [0, 1] * 29


def test_history_from_before_there_were_orders_has_bigsciences(sources):
    first = open_data(sources[0], train=30)
    history = first.history(10) | {"version": 1}
    del history["sample_order"]
    resumed = open_data(sources[0], train=30, history=history, sample_order="bigscience")
    assert resumed.history(10) == first.history(10)


def test_evaluation_follows_the_checkpoints_order(sources):
    flags = {"split": "1,1", "valid": 19}
    first = open_data(*sources, train=30, sample_order="core", **flags)
    again = open_data(*sources, history=first.history(10), **flags)
    default = open_data(*sources, **flags)
    samples = [read(corpus.valid["valid"], 0, 19) for corpus in (first, again, default)]
    assert samples[0] == samples[1] != samples[2]


@pytest.mark.parametrize(
    ("args", "order"),
    [
        (BIGSCIENCE | CYCLIC | {"data_path": ["1", "a"]}, "bigscience"),
        (OLD_LEGACY | BLEND, "legacy"),
        (LEGACY | BLEND | CYCLIC, "legacy"),
        (CORE_5 | BLEND, "core-0.10"),
        (CORE_5 | {"train_data_path": ["1", "a"]}, "legacy"),
        (CORE_7 | {"train_data_path": ["1", "a"]}, "core-0.10"),
        (CORE_10, "core-0.10"),
        (CORE_11, "core"),
        (CORE_20 | BLEND | CYCLIC, "core"),
        (CORE_20 | {"data_path": ["a", "b"], "mid_level_dataset_surplus": 0.1}, "core"),
    ],
)
def test_arguments_tell_the_order(args, order):
    assert sample_order_of(args) == sample_order_of(args, "bigscience") == order


@pytest.mark.parametrize("args", [{}, CORE_4, OLD_LEGACY | {"codecarbon_dir": None}])
def test_user_names_an_order_that_the_arguments_do_not_tell(args):
    with pytest.raises(UserError, match="Name it with --sample-order"):
        sample_order_of(args)
    assert sample_order_of(args, "legacy") == "legacy"


@pytest.mark.parametrize(
    ("args", "named"),
    [
        (BIGSCIENCE | {"curriculum_learning": True}, "--curriculum-learning"),
        (BIGSCIENCE | CYCLIC | {"train_weighted_split_weights": [["1", "2"]]}, "cyclic over"),
        (OLD_LEGACY | CYCLIC | BLEND, "cyclic over a blend"),
        (LEGACY | {"fim_rate": 0.5}, "--fim-rate"),
        (LEGACY | {"data_path": ["0", "a", "1", "b"]}, "a weight of 0"),
        (LEGACY | {"train_data_exact_num_epochs": 2}, "--train-data-exact-num-epochs"),
        (CORE_10 | {"renormalize_blend_weights": True}, "--renormalize-blend-weights"),
        (CORE_20 | BLEND | {"mid_level_dataset_surplus": 0.1}, "surplus 0.1"),
        (CORE_20 | CYCLIC | {"data_sharding": False}, "--no-data-sharding"),
        (CORE_20 | {"fim_data": True, "dataloader_type": "external"}, "--fim-data and .* external"),
    ],
)
def test_run_with_other_samples_is_refused_by_name(args, named):
    with pytest.raises(UserError, match=f"{named}.*--finetune"):
        sample_order_of(args, "core")
