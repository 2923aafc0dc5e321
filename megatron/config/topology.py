"""Which rank sits where."""

import itertools
from dataclasses import dataclass
from typing import Literal, NamedTuple

Axis = Literal["pipe", "data", "tensor"]


class Coordinates(NamedTuple):
    pipe: int
    data: int
    tensor: int


@dataclass(frozen=True)
class Topology:
    """A grid of ranks. Tensor neighbours are adjacent, so that they share a node's fast links."""

    pipe: int = 1
    data: int = 1
    tensor: int = 1

    @property
    def size(self) -> int:
        return self.pipe * self.data * self.tensor

    def rank(self, pipe: int, data: int, tensor: int) -> int:
        return (pipe * self.data + data) * self.tensor + tensor

    def coordinates(self, rank: int) -> Coordinates:
        replica, tensor = divmod(rank, self.tensor)
        return Coordinates(*divmod(replica, self.data), tensor)

    def groups(self, axis: Axis) -> list[list[int]]:
        """The lines of the grid along one axis."""
        lines: dict[Coordinates, list[int]] = {}
        for place in itertools.product(range(self.pipe), range(self.data), range(self.tensor)):
            start = Coordinates(*place)._replace(**{axis: 0})
            lines.setdefault(start, []).append(self.rank(*place))
        return list(lines.values())

    def __str__(self) -> str:
        return f"TP {self.tensor} x PP {self.pipe} x DP {self.data}"
