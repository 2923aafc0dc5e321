"""Which records go to which command under --stage-split, and to which split under --split.

A hash of a record's texts gives it a number from 0 to 1, its lot, and each part takes a range of
lots. So its part does not depend on other records, and its copies cannot be both trained on and
held out. A run begun by the first release goes on `by_place`, by the records' places in the file.
"""

from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from megatron.config.blends import SPLITS, Interval, SplitShare
from megatron.posttrain.streams import Numbers, shuffled

_LOTS = 2**32
#: Not --seed, so that the order of held-out records is the same in every run.
_ORDER_SEED = 0


class StageSplitPart(NamedTuple):
    """One of the parts of --stage-split."""

    shares: tuple[float, ...]
    number: int
    by_place: bool = False

    def places(self) -> Iterator[float] | None:
        """Under `by_place`, each record's lot in turn. Every ten are spread evenly."""
        order = np.random.RandomState(0)
        tens = iter(lambda: (order.permutation(10) + order.rand()).tolist(), None)
        return (lot / 10 for ten in tens for lot in ten) if self.by_place else None

    def has(self, digest: bytes, place: float | None) -> bool:
        lot = int.from_bytes(digest) / _LOTS if place is None else place
        start, end = _part(self.shares, self.number)
        return start <= lot < end


def bounds(portion: SplitShare | Interval) -> tuple[float, float]:
    """The range of lots that a portion takes, between 0 and 1."""
    if isinstance(portion, Interval):
        return portion.start, portion.end
    return _part(portion.shares, SPLITS.index(portion.split))


def examples_of(
    lots: NDArray[np.uint32], portion: SplitShare | Interval, by_place: bool
) -> Numbers:
    """The numbers of a portion's examples, shuffled so that packed rows are mixed."""
    examples = shuffled(len(lots), _ORDER_SEED)
    if by_place:
        own = portion.documents(len(lots))
        return examples[own.start : own.stop]
    (start, end), drawn = bounds(portion), lots[examples] / _LOTS
    return examples[(start <= drawn) & (drawn < end)]


def _part(shares: tuple[float, ...], number: int) -> tuple[float, float]:
    ends = list(accumulate(shares, initial=0.0))
    return ends[number] / ends[-1], ends[number + 1] / ends[-1]
