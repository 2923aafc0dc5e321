"""Numbered samples from a weighted mix of tokenized files. Each file repeats when it runs out."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from megatron.data.blend import Blend, normalize
from megatron.data.cache import IndexCache
from megatron.data.indexed import IndexedDataset
from megatron.posttrain.rows import padded

Numbers = NDArray[np.int64]


@functools.lru_cache(maxsize=64)
def shuffled(count: int, *seeds: int) -> Numbers:
    """NumPy keeps the results of RandomState the same in every version."""
    return np.random.RandomState(seeds).permutation(count)


@dataclass(frozen=True)
class Source:
    """Some of a file's examples. A sample is one of them, or a row packed with several."""

    dataset: IndexedDataset
    examples: Numbers
    #: In one example.
    documents: int
    #: If packed: where in `examples` each row starts, and where the last ends.
    bounds: Numbers | None = None

    def __len__(self) -> int:
        return len(self.examples) if self.bounds is None else len(self.bounds) - 1

    def rows(self, number: int, seed: int) -> list[NDArray[np.integer]]:
        epoch, place = divmod(number, len(self))
        sample = shuffled(len(self), seed, epoch)[place]
        if self.bounds is None:
            first = self.examples[sample] * self.documents
            return [self.dataset[first + n] for n in range(self.documents)]
        packed = self.examples[self.bounds[sample] : self.bounds[sample + 1]]
        return [np.concatenate([self.dataset[each] for each in packed])]


def pack(lengths: NDArray[np.integer], room: int) -> Numbers:
    """Fills each row with the next documents, for as long as they fit whole."""
    ends, bounds = np.cumsum(lengths, dtype=np.int64), [0]
    while (first := bounds[-1]) < len(ends):
        bounds.append(int(ends.searchsorted(ends[first] - lengths[first] + room, side="right")))
    return np.array(bounds)


class Mix:
    """An item is `width` samples in a row, and is read as all their rows end to end."""

    def __init__(
        self,
        sources: Sequence[Source],
        weights: Sequence[float],
        *,
        items: int,
        width: int,
        seq_length: int,
        seed: int,
        cache: IndexCache,
    ) -> None:
        self._sources, self._items, self._width = sources, items, width
        self._seq_length, self._seed = seq_length, seed
        self._blend = Blend(normalize(weights), items * width, cache)

    def __len__(self) -> int:
        return self._items

    def epochs(self) -> list[float]:
        taken = self._blend.taken(self._items * self._width)
        return [count / len(source) for count, source in zip(taken, self._sources, strict=True)]

    def read(self, items: Numbers) -> Numbers:
        samples = (items % self._items)[:, None] * self._width + np.arange(self._width)
        places = self._blend.locate(samples.reshape(-1)).tolist()
        rows = [row for source, n in places for row in self._sources[source].rows(n, self._seed)]
        return padded(rows, self._seq_length).reshape(len(items), -1)
