"""Which rank sits where."""

import itertools
from dataclasses import dataclass
from typing import Literal, NamedTuple

Axis = Literal["pp", "dp", "tp"]


class Coordinates(NamedTuple):
    pp: int
    dp: int
    tp: int


@dataclass(frozen=True)
class Topology:
    """A grid of ranks. Tensor neighbours are adjacent, so that they share a node's fast links."""

    pp: int = 1
    dp: int = 1
    tp: int = 1

    @property
    def size(self) -> int:
        return self.pp * self.dp * self.tp

    def rank(self, pp: int, dp: int, tp: int) -> int:
        return (pp * self.dp + dp) * self.tp + tp

    def coordinates(self, rank: int) -> Coordinates:
        replica, tp = divmod(rank, self.tp)
        return Coordinates(*divmod(replica, self.dp), tp)

    def groups(self, axis: Axis) -> list[list[int]]:
        """The lines of the grid along one axis."""
        lines: dict[Coordinates, list[int]] = {}
        for place in itertools.product(range(self.pp), range(self.dp), range(self.tp)):
            start = Coordinates(*place)._replace(**{axis: 0})
            lines.setdefault(start, []).append(self.rank(*place))
        return list(lines.values())

    def __str__(self) -> str:
        return f"TP {self.tp} x PP {self.pp} x DP {self.dp}"
