"""Finds which weight each part of an optimizer's state belongs to, where no name is stored.

Megatron's optimizers store their state by position alone. The positions follow from the order of a
rank's weights, and are checked against the weights' shapes or values.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from megatron.config.divisors import round_up
from megatron.parallel.boxes import Box, Shape
from megatron.pretrained.foreign.lazy import Lazy, joined, run_of
from megatron.pretrained.foreign.names import HEAD, WORDS

#: In elements. Each weight starts this far into its bucket, or a multiple of it.
_ALIGNMENT = 64
#: What one of Adam's updates may add to an element.
_LARGEST_UPDATE = 1e-3


def group_orders(shapes: Mapping[str, Shape]) -> Iterator[list[str]]:
    """The orders that parameter groups can give a rank's weights, the usual ones first.

    Groups part the word tables, the other matrices and the vectors. Each keeps the model's order.
    """
    kinds = {n: 0 if n in (WORDS, HEAD) else 1 if len(s) > 1 else 2 for n, s in shapes.items()}
    for groups in (0, 0, 1), *itertools.product(range(3), repeat=3):
        yield sorted(shapes, key={name: groups[kind] for name, kind in kinds.items()}.__getitem__)


def buffer_starts(masters: Lazy, weights: Sequence[tuple[str, Lazy]]) -> dict[str, int] | None:
    """Where each weight starts in the distributed optimizer's buckets, laid end to end.

    The weights come in reverse. Each is aligned within its bucket, but a bucket's end is not padded
    and is not recorded. So where the two differ, the values decide. None if nothing fits.
    """
    starts, end, bucket_start = {}, 0, 0
    for name, weight in reversed(weights):
        start = bucket_start + round_up(end - bucket_start, _ALIGNMENT)
        if start != end and misfit_at(masters, end, weight) < misfit_at(masters, start, weight):
            start = bucket_start = end
        starts[name], end = start, start + math.prod(weight.shape)
    return starts if end <= masters.shape[0] else None


def misfit_at(masters: Lazy, start: int, weight: Lazy) -> float:
    """The `misfit` of a weight, if its master is at `start` in a flat buffer."""
    if start + math.prod(weight.shape) > masters.shape[0]:
        return math.inf
    return misfit(run_of(masters, start, weight.shape).read, weight.read, Box.whole(weight.shape))


def misfit(master: Callable[[Box], Tensor], weight: Callable[[Box], Tensor], box: Box) -> float:
    """How far a master is from its weight, in a box's first row. Above 1, it is another tensor.

    More than rounding may part them: some versions save weights that are one update old.
    """
    row = Box(box.offset, (*(1 for _ in box.shape[1:]), box.shape[-1]))
    wide, narrow = master(row).float(), weight(row).float()
    allowed = narrow.norm() / 4 + _LARGEST_UPDATE * math.sqrt(row.volume)
    return ((wide - narrow).norm() / allowed).nan_to_num(math.inf).item()


def joined_buckets(label: str, buckets: Sequence[Lazy], unpadded: Any) -> Lazy:
    """A buffer's buckets end to end. Older versions pad them, and may record their true sizes."""
    (sizes,) = unpadded.values() if unpadded else [[bucket.shape[0] for bucket in buckets]]
    return joined(label, [run_of(each, 0, (n,)) for each, n in zip(buckets, sizes, strict=True)])
