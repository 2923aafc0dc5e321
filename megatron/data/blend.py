"""Interleaves sources by weight, as Megatron does: each item goes to the one furthest behind.

The counts after n items seem to need all n dealt, but a blend forgets how it began. Call
w * n - j the lag at item n of sample j of a source with weight w, and let level(n) be the
(n + 1)-th largest lag among all samples. It lies between 0 and 1. Only n samples are gone by
then, so the one that is dealt has a lag of at least level(n).

Every lag grows by at least m an item, where m is the least weight. Among the level(n) / m items
before n, take the one, t, with the lowest level(t) - m * t. All that was dealt before t has by then
risen above the level, where there is room for just t samples. The counts are those, whatever came
first.

So dealing from any counts that add up, and hold no sample of negative lag, reaches the true counts
within that warm-up, and stays with them. All of this holds for the rounded lags, given some slack.
"""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from megatron import _native
from megatron.data.cache import IndexCache

Counts = NDArray[np.int64]

_ROUNDING = 2.0**-45  # bounds the error of a lag, for each item dealt
_REMEMBERED = 8  # Saving asks for counts a few batches behind the reader's.
_LEAST_STRIDE, _STRIDE_PER_SOURCE = 1024, 16


def normalize(weights: Sequence[float]) -> list[float]:
    # From Python 3.12 `sum` compensates for rounding, and the last bit decides ties.
    *_, total = accumulate(weights)
    return [weight / total for weight in weights]


class Blend:
    """Says for any item which source supplies it, and which of its samples."""

    def __init__(self, shares: Sequence[float], saved: Sequence[int] | None = None) -> None:
        """`saved` is what `taken` gave at some item, from which it is then quick to go on."""
        self._weights = np.array(shares) / np.sum(shares)
        self._stride = max(_LEAST_STRIDE, _STRIDE_PER_SOURCE * len(shares))
        self._table = np.zeros((1, len(shares)), np.int64)  # the counts at each stride
        self._saved = [] if saved is None else [(sum(saved), np.array(saved, np.int64))]
        self._recent: list[tuple[int, Counts]] = []

    def tabulate(self, length: int, cache: IndexCache) -> None:
        """Store counts along `length` items, if that speeds up a reader that jumps about."""
        if length > self._stride and self._weights.min() < 1 / self._stride:
            shape = length // self._stride + 1, len(self._weights)
            key, size = [self._weights.tolist(), self._stride, shape], 8 * shape[0] * shape[1]
            content = cache.fetch("blend", key, size, lambda: self._build_table(shape))
            self._table = content.view(np.int64).reshape(shape)

    def locate(self, items: NDArray[np.int64]) -> NDArray[np.int64]:
        """The (source, sample number in it) of each item: [len(items), 2]."""
        if len(self._weights) == 1 or not len(items):
            return np.stack([np.zeros_like(items), items], axis=1)
        rising, rows = np.unique(items, return_inverse=True)
        runs = np.split(rising, np.flatnonzero(np.diff(rising) > self._stride) + 1)
        return np.concatenate([self._deal(run)[0] for run in runs])[rows]

    def taken(self, items: int) -> list[int]:
        """How many of the first `items` each source supplies."""
        for item, counts in (0, self._table[0]), *self._saved, *self._recent:
            if item == items:
                return counts.tolist()
        return self._deal(np.array([items - 1]))[1].tolist()

    def estimate(self, items: int) -> Counts:
        """`taken` to within a sample or so, at once: the samples that have the largest lags."""
        due = self._weights * items
        counts = due.astype(np.int64)
        counts[np.argsort(counts - due, kind="stable")[: items - counts.sum()]] += 1
        return counts

    def at_most(self, items: int) -> Counts:
        """An upper bound on `taken`, at once: no sample is dealt before it is due."""
        return (self._weights * max(items - 1, 1) + _ROUNDING * items).astype(np.int64) + 1

    def _deal(self, items: NDArray[np.int64]) -> tuple[NDArray[np.int64], Counts]:
        """The places of some rising items, and the counts after the last."""
        counts = self._start_for(int(items[0]))
        places = _native.deal_blend(self._weights, counts, items)
        # The reader's thread and the saver's share this list, so it is replaced and never changed.
        self._recent = [*self._recent, (int(items[-1]) + 1, counts)][-_REMEMBERED:]
        return places, counts

    def _start_for(self, item: int) -> Counts:
        """The nearest counts from which dealing is right by this item."""
        row = min(item // self._stride, len(self._table) - 1)
        known = (row * self._stride, self._table[row]), *self._saved, *self._recent
        start, counts = max((each for each in known if each[0] <= item), key=lambda each: each[0])
        if item - start > len(counts) and item - start > (warm_up := self._warm_up(item)):
            return self.estimate(item - warm_up)
        return counts.copy()

    def _warm_up(self, item: int) -> int:
        level = (self._weights * item - self.estimate(item)).max()
        growth = max(0.99 * self._weights.min(), 2.0**-60)
        return int((level + 2 * _ROUNDING * item) / growth) + 2

    def _build_table(self, shape: tuple[int, int]) -> Counts:
        table = np.zeros(shape, np.int64)
        for row in range(1, len(table)):
            table[row] = table[row - 1]
            _native.deal_blend(self._weights, table[row], np.array([row * self._stride - 1]))
        return table
