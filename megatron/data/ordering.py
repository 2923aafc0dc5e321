"""The few rules in which the sample orders of Megatron's branches differ."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from megatron.config.blends import Interval, SplitShare
from megatron.config.data import SampleOrder
from megatron.data.blend import normalize

#: Each source of a blend is indexed for this much more than its share.
SURPLUS = 0.005


@dataclass(frozen=True, kw_only=True)
class Ordering:
    """One branch's rules. Each can move a bound or add an epoch, and so change every sample."""

    #: A last epoch of which less than this is used gets a shuffle of its own.
    nearly_whole_epoch: float = 0.80
    #: Whether the branch has megatron-core's datasets.
    is_core: bool = False
    #: Whether a source's share is rounded up before the surplus is added.
    rounds_share_first: bool = False
    #: Whether a blend is as long as its sources' shares together, and not as its target.
    adds_up_shares: bool = True
    #: Whether `--train-data-path 1 PREFIX` is a blend, as `--data-path 1 PREFIX` always is.
    blends_lone_split_path: bool = False

    def documents(self, portion: SplitShare | Interval, count: int) -> range:
        """A portion of so many documents. Core rounds each bound of --split, not each share."""
        if self.is_core and isinstance(portion, SplitShare):
            portion = portion.interval()
        return portion.documents(count)

    def shares(self, weights: Sequence[float]) -> list[float]:
        """The weights over their sum, whose last bit depends on the order of adding."""
        if not self.is_core:
            return normalize(weights)
        total = float(np.sum(weights))
        return [weight / total for weight in weights]

    def demand(self, items: int, share: float) -> int:
        """How many samples a source is indexed for, to supply its share of a blend's items."""
        due = items * share
        return math.ceil((math.ceil(due) if self.rounds_share_first else due) * (1 + SURPLUS))

    def blend_length(self, items: int, shares: Sequence[float]) -> int:
        """The length of a weighted blend that is built for so many items."""
        if self.rounds_share_first:
            return sum(math.ceil(items * share) for share in shares)
        return sum(self.demand(items, share) for share in shares)


ORDERINGS: dict[SampleOrder, Ordering] = {
    "bigscience": Ordering(nearly_whole_epoch=0.95, adds_up_shares=False),
    "legacy": Ordering(blends_lone_split_path=True),
    "core-0.10": Ordering(is_core=True),
    "core": Ordering(is_core=True, rounds_share_first=True),
}
