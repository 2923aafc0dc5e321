"""The mesh of ranks: its named axes, and which rank sits where."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

Axis = Literal["pp", "dp", "tp"]
#: From the slowest to the fastest, so that TP neighbours are adjacent and share a node's links.
AXES: tuple[Axis, ...] = ("pp", "dp", "tp")


class Coordinates(NamedTuple):
    """A rank's number along each axis."""

    pp: int
    dp: int
    tp: int


@dataclass(frozen=True)
class Topology:
    """The number of ranks along each axis."""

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

    def groups(self, *axes: Axis) -> list[list[int]]:
        """The sets of ranks that differ only along these axes."""
        groups: dict[Coordinates, list[int]] = {}
        for rank in range(self.size):
            corner = self.coordinates(rank)._replace(**dict.fromkeys(axes, 0))
            groups.setdefault(corner, []).append(rank)
        return list(groups.values())

    def __str__(self) -> str:
        return f"TP {self.tp} x PP {self.pp} x DP {self.dp}"
