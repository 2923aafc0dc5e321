"""A compacted micro-batch has each distinct token once, and gives back every row."""

import random

import pytest
import torch

from megatron.model.compaction import Compaction, compact_order


def random_rows(seed):
    chance = random.Random(seed)
    rows = [chance.choices(range(2), k=chance.randint(1, 7)) for _ in range(chance.randint(1, 6))]
    shareable = [chance.randrange(len(row)) for row in rows]
    return rows, shareable, Compaction(*map(torch.from_numpy, compact_order(rows, shareable)))


@pytest.mark.parametrize("seed", range(40))
def test_positions_share_a_place_only_if_both_may_and_all_before_them_is_the_same(seed):
    rows, shareable, compaction = random_rows(seed)
    places, firsts = compaction.places.tolist(), {}
    for n, row in enumerate(rows):
        for at in range(len(row)):
            may_share = n > 0 and at < min(shareable[n - 1], shareable[n])
            if may_share and row[: at + 1] == rows[n - 1][: at + 1]:
                assert places[n][at] == places[n - 1][at]
            else:
                assert places[n][at] not in firsts
                firsts[places[n][at]] = n * len(places[n]) + at
        assert set(places[n][len(row) - 1 :]) == {places[n][len(row) - 1]}
    assert dict(enumerate(compaction.sources.tolist())) == firsts


@pytest.mark.parametrize("seed", range(5))
def test_the_copies_gradients_are_summed(seed):
    *_, compaction = random_rows(seed)
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(1, len(compaction.sources), 3, generator=generator)
    grad = torch.randn(*compaction.places.shape, 3, generator=generator)
    copies = torch.nn.functional.one_hot(compaction.places).float()
    torch.testing.assert_close(compaction.expand(x), copies @ x[0])
    torch.testing.assert_close(compaction.compact(compaction.expand(x)), x)
    torch.testing.assert_close(compaction.sum_copies(grad), (copies.mT @ grad).sum(0)[None])
