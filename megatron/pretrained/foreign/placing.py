"""Finds which weight each part of an optimizer's state belongs to, where no name is stored.

Megatron's optimizers store their state by position alone. The positions follow from the order of a
rank's weights, and are checked against the weights' shapes or values.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from megatron.config.divisors import round_up
from megatron.parallel.boxes import Box, Shape
from megatron.pretrained.foreign.lazy import Lazy, run_of
from megatron.pretrained.foreign.names import HEAD, WORDS

#: In elements. Each weight starts this far into its bucket, or a multiple of it.
_ALIGNMENT = 64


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
        if start != end and not holds(masters, start, weight):
            start = bucket_start = end
        starts[name], end = start, start + math.prod(weight.shape)
    return starts if (end,) == masters.shape else None


def holds(masters: Lazy, start: int, weight: Lazy) -> bool:
    """Whether a flat buffer has this weight's master at `start`."""
    if start + math.prod(weight.shape) > masters.shape[0]:
        return False
    return agree(run_of(masters, start, weight.shape).read, weight.read, Box.whole(weight.shape))


def agree(master: Callable[[Box], Tensor], weight: Callable[[Box], Tensor], box: Box) -> bool:
    """Whether a master rounds to its weight, in a vector's box or the first row of a matrix's."""
    row = Box(box.offset, (1, *box.shape[1:])) if len(box.shape) > 1 else box
    wide, narrow = master(row).float(), weight(row).float()
    # The coarsest type is bfloat16, and the finest steps of float16 are 6e-8.
    return torch.allclose(wide, narrow, rtol=2**-7, atol=1e-7 + 2**-12 * narrow.abs().max().item())
