"""The blend's shortcuts against a scan of every source for every item."""

import numpy as np
import pytest

from megatron import _native
from megatron.data.blend import Blend
from megatron.data.cache import IndexCache
from tests.data.helpers import open_data, read, write_source

ITEMS = 3000
WEIGHTS = {
    "equal": lambda random, count: np.ones(count),
    "whole": lambda random, count: random.integers(1, 5, count).astype(float),
    "tenths": lambda random, count: random.integers(1, 10, count) / 10,
    "a few bits apart": lambda random, count: 1 + random.integers(0, 4, count) * 2.0**-52,
    "nearly equal": lambda random, count: 1 + random.random(count) * 1e-9,
    "spread": lambda random, count: random.lognormal(0, 1, count),
    "one large": lambda random, count: np.append(random.random(count - 1) + 0.2, 3 * count),
}


def scan(shares, taken, count):
    """The (source, sample number) of the next items, by Megatron's loop."""
    weights, taken, places = shares / shares.sum(), np.array(taken), []
    for item in range(taken.sum(), taken.sum() + count):
        source = int(np.argmax(weights * max(item, 1) - taken))
        places.append([source, int(taken[source])])
        taken[source] += 1
    return np.array(places)


@pytest.fixture(params=[(kind, count) for kind in WEIGHTS for count in (2, 3, 7, 41)], ids=str)
def shares(request):
    kind, count = request.param
    return WEIGHTS[kind](np.random.default_rng(count), count)


@pytest.fixture
def dealt(monkeypatch):
    """How many items each call has dealt."""
    counts, deal = [], _native.deal_blend

    def counting(weights, taken, items):
        counts.append(items[-1] + 1 - taken.sum())
        return deal(weights, taken, items)

    monkeypatch.setattr(_native, "deal_blend", counting)
    return counts


def test_any_item_is_found_without_those_before_it(shares):
    expected = scan(shares, [0] * len(shares), ITEMS)
    assert (Blend(shares).locate(np.arange(ITEMS)) == expected).all()
    random, wandering = np.random.default_rng(0), Blend(shares)
    for item in random.integers(1, ITEMS, 60).tolist():
        counts = np.bincount(expected[:item, 0], minlength=len(shares))
        assert Blend(shares).taken(item) == counts.tolist()
        assert (counts <= wandering.at_most(item)).all()
        assert abs(counts - wandering.estimate(item)).max() <= 1
        items = random.integers(0, ITEMS, 3).repeat(2)
        assert (wandering.locate(items) == expected[items]).all()


@pytest.mark.parametrize("start", [4 * 10**9, 10**12])
def test_order_holds_where_rounding_is_coarse(shares, start):
    taken = Blend(shares).taken(start)
    expected = scan(shares, taken, ITEMS // 2)
    items = start + np.arange(len(expected))
    assert (Blend(shares, taken).locate(items) == expected).all()
    assert (Blend(shares).locate(items[-9:]) == expected[-9:]).all()


def test_table_serves_a_reader_that_jumps_about(tmp_path, dealt):
    shares = np.array([0.6, 0.3999, 0.0001])
    expected, blend = scan(shares, [0, 0, 0], 6000), Blend(shares)
    blend.tabulate(6000, IndexCache(tmp_path))
    for item in 5999, 1024, 4095, 1023, 0:
        assert (blend.locate(np.array([item])) == expected[item]).all()
    assert max(dealt) <= 1024


def test_start_and_resume_deal_only_what_they_read(tmp_path, dealt):
    """The rare source makes any jump as dear as dealing from the start."""
    sources = [write_source(tmp_path, tag) for tag in range(3)]
    words = 0.7, sources[0], 0.3, sources[1], 1e-7, sources[2]
    fresh = open_data(*words, train=50_000)
    read(fresh.train, 0, 8), read(fresh.train, 8, 16), fresh.history(8)
    assert sum(dealt) == 16

    history, expected = fresh.history(40_000), read(fresh.train, 40_000, 40_008)
    dealt.clear()
    resumed = open_data(*words, train=50_000, history=history | {"version": 1})
    assert resumed.history(40_000) == history
    assert read(resumed.train, 40_000, 40_008) == expected
    assert sum(dealt) == 8
