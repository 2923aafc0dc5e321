"""The mesh of ranks: its named axes, and which rank sits where.

Experts add no ranks. They fold each stage's DP x CP x TP ranks a second way, as EDP x EP x ETP.
"""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

Axis = Literal["pp", "dp", "cp", "tp", "edp", "ep", "etp"]
#: From the slowest to the fastest, so that TP neighbours are adjacent and share a node's links.
AXES: tuple[Axis, ...] = ("pp", "dp", "cp", "tp")
EXPERT_AXES: tuple[Axis, ...] = ("pp", "edp", "ep", "etp")
#: Along these, ranks hold the same weights and see other tokens. ZeRO shards over them.
DATA_AXES: tuple[Axis, ...] = ("dp", "cp", "edp")


class Coordinates(NamedTuple):
    """A rank's number along each axis."""

    pp: int
    dp: int
    cp: int
    tp: int


@dataclass(frozen=True, kw_only=True)
class Topology:
    """The number of ranks along each axis."""

    pp: int = 1
    dp: int = 1
    cp: int = 1
    tp: int = 1
    ep: int = 1
    #: None splits an expert over all TP ranks.
    expert_tp: int | None = None

    @property
    def etp(self) -> int:
        return self.expert_tp or self.tp

    @property
    def edp(self) -> int:
        return self.dp * self.cp * self.tp // (self.ep * self.etp)

    @property
    def size(self) -> int:
        return self.along(*AXES)

    def along(self, *axes: Axis) -> int:
        """The size of a group along these axes."""
        return math.prod(getattr(self, axis) for axis in axes)

    def stride(self, axis: Axis) -> int:
        """The distance between neighbours along an axis."""
        fold = AXES if axis in AXES else EXPERT_AXES
        return self.along(*fold[fold.index(axis) + 1 :])

    def place(self, rank: int, axis: Axis) -> int:
        return rank // self.stride(axis) % self.along(axis)

    def rank(self, pp: int = 0, dp: int = 0, cp: int = 0, tp: int = 0) -> int:
        return ((pp * self.dp + dp) * self.cp + cp) * self.tp + tp

    def coordinates(self, rank: int) -> Coordinates:
        return Coordinates(*(self.place(rank, axis) for axis in AXES))

    def groups(self, *axes: Axis) -> list[list[int]]:
        """The sets of ranks that differ only along these axes, which are all of one folding."""
        groups: dict[int, list[int]] = {}
        steps = [(self.stride(axis), self.along(axis)) for axis in axes]
        for rank in range(self.size):
            corner = rank - sum(rank // stride % size * stride for stride, size in steps)
            groups.setdefault(corner, []).append(rank)
        return list(groups.values())

    def __str__(self) -> str:
        dense = f"TP {self.tp}" + f" x CP {self.cp}" * (self.cp > 1)
        experts = f", EP {self.ep}" * (self.ep > 1) + f", ETP {self.etp}" * (self.etp != self.tp)
        return f"{dense} x PP {self.pp} x DP {self.dp}{experts}"
