"""Interleaves sources by weight, as Megatron does."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from megatron import _native
from megatron.data.cache import IndexCache

_STRIDE = 1024


def normalize(weights: Sequence[float]) -> list[float]:
    # From Python 3.12 `sum` compensates for rounding, and the last bit decides ties.
    *_, total = accumulate(weights)
    return [weight / total for weight in weights]


class Blend:
    """Says for each of `length` items which source supplies it, and which of its samples.

    Each item goes to the source that is furthest behind its share. Only the counts at every
    1,024th item are stored; the items between are dealt again when asked for.
    """

    def __init__(self, shares: Sequence[float], length: int, cache: IndexCache) -> None:
        self._weights = np.array(shares) / np.sum(shares)
        self._shape = length // _STRIDE + 1, len(shares)
        if len(shares) == 1:
            self._counts = np.arange(0, length + 1, _STRIDE).reshape(self._shape)
        else:
            size = 8 * self._shape[0] * self._shape[1]
            content = cache.fetch("blend", [list(shares), self._shape], size, self._build)
            self._counts = content.view(np.int64).reshape(self._shape)

    def locate(self, items: NDArray[np.int64]) -> NDArray[np.int64]:
        """The (source, sample number in it) of each item: [len(items), 2]."""
        places = np.empty((len(items), 2), np.int64)
        blocks, rows = np.divmod(items, _STRIDE)
        for block in np.unique(blocks).tolist():
            taken = self._counts[block].copy()
            dealt = _native.deal_blend(self._weights, taken, block * _STRIDE, _STRIDE)
            places[blocks == block] = dealt[rows[blocks == block]]
        return places

    def taken(self, items: int) -> list[int]:
        """How many of the first `items` each source supplies."""
        block, rest = divmod(items, _STRIDE)
        taken = self._counts[block].copy()
        _native.deal_blend(self._weights, taken, block * _STRIDE, rest)
        return taken.tolist()

    def _build(self) -> NDArray[np.int64]:
        counts = np.zeros(self._shape, np.int64)
        for block in range(1, len(counts)):
            counts[block] = counts[block - 1]
            _native.deal_blend(self._weights, counts[block], (block - 1) * _STRIDE, _STRIDE)
        return counts
