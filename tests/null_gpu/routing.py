"""Makes up the counts that the host reads under EP, since the null GPU would give it zeros.

The product still makes its read, so the log has the copy and the sync. Only the numbers are ours.
Every rank of a group makes up the same table, so what one sends is what another expects.
"""

import contextlib
import itertools
import random
from unittest import mock

import torch

from megatron.parallel.dispatch import Dispatch


def _even(rows, ranks, _):
    return [len(range(rank, rows, ranks)) for rank in range(ranks)]


def _random(rows, ranks, chance):
    cuts = sorted(chance.randint(0, rows) for _ in range(ranks - 1))
    return [last - first for first, last in itertools.pairwise([0, *cuts, rows])]


def _first(rows, ranks, _):
    return [rows] + [0] * (ranks - 1)


#: How many of a rank's rows go to each rank.
ROUTINGS = {"even": _even, "random": _random, "first": _first}


@contextlib.contextmanager
def made_up_counts(routing="even"):
    start, read, chance = Dispatch.__init__, torch.Tensor.tolist, random.Random(0)

    def dispatch(self, choices, experts, group):
        sends = [ROUTINGS[routing](choices.numel(), group.size, chance) for _ in range(group.size)]

        def counts(tensor):
            assert read(tensor) == [[0] * group.size] * 2
            return [sends[group.rank], [each[group.rank] for each in sends]]

        with mock.patch.object(torch.Tensor, "tolist", counts):
            start(self, choices, experts, group)

    with mock.patch.object(Dispatch, "__init__", dispatch):
        yield
