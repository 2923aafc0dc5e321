"""A micro-batch as one row of its distinct tokens: no padding, and each shared prefix once.

Only attention mixes positions, and it is causal. So rows that start alike have the same
activations there, and the other layers need to compute those once. Attention and the last layer
are given whole rows, by a gather whose backward pass sums the gradients of a token's copies.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor


class Compaction(NamedTuple):
    """The way from [sample, position] to the one row, and back."""

    #: Where each token of the one row stands in the samples, end to end.
    sources: Tensor
    #: [sample, position]: where each stands in the one row. Padding repeats its sample's last.
    places: Tensor

    def compact(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1).index_select(0, self.sources)[None]

    def expand(self, x: Tensor) -> Tensor:
        return x.squeeze(0).index_select(0, self.places.flatten()).unflatten(0, self.places.shape)

    def sum_copies(self, grad: Tensor) -> Tensor:
        """The gradient of `expand`'s input, for use outside autograd."""
        total = grad.new_zeros(len(self.sources), grad.shape[2])
        return total.index_add_(0, self.places.flatten(), grad.flatten(0, 1))[None]


def compact_order(
    rows: Sequence[Sequence[int]], shareable: Sequence[int]
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The `sources` and `places` of rows of ids.

    Each row shares what it has in common with the row before, within the first `shareable`
    positions of both.
    """
    width = max(map(len, rows))
    places, sources, count = np.empty((len(rows), width), np.int64), [], 0
    for n, row in enumerate(rows):
        most = min(shareable[n - 1 : n + 1]) if n else 0
        shared = int(np.equal(row[:most], rows[n - 1][:most]).cumprod().sum())
        own = np.arange(shared, len(row))
        places[n, :shared], places[n, own] = places[n - 1, :shared], count + own - shared
        places[n, len(row) :] = places[n, len(row) - 1]
        sources.append(n * width + own)
        count += len(own)
    return np.concatenate(sources), places
