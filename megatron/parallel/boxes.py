"""Rectangular parts of a global tensor."""

import math
from collections.abc import Iterator
from typing import NamedTuple

Shape = tuple[int, ...]

_ELEMENTS_A_BAND = 1 << 22


class Box(NamedTuple):
    """A rectangular part of a global tensor: its first index and its size in each dimension."""

    offset: Shape
    shape: Shape

    @classmethod
    def whole(cls, shape: Shape) -> "Box":
        return cls((0,) * len(shape), shape)

    @property
    def volume(self) -> int:
        return math.prod(self.shape)

    def overlap(self, other: "Box") -> "Box":
        """What both boxes hold. Its volume is 0 if they do not meet."""
        offset, shape = [], []
        for a, a_size, b, b_size in zip(*self, *other, strict=True):
            offset.append(max(a, b))
            shape.append(max(0, min(a + a_size, b + b_size) - max(a, b)))
        return Box(tuple(offset), tuple(shape))

    def within(self, outer: "Box") -> tuple[slice, ...]:
        """The index of this box in a tensor that holds `outer`."""
        starts = (a - b for a, b in zip(self.offset, outer.offset, strict=True))
        return tuple(slice(a, a + size) for a, size in zip(starts, self.shape, strict=True))

    def bands(self) -> Iterator["Box"]:
        """This box as runs of whole rows, each small enough to copy."""
        if self.volume <= _ELEMENTS_A_BAND:
            yield self
            return
        (first, *offset), (rows, *shape) = self
        step = max(1, _ELEMENTS_A_BAND // math.prod(shape))
        for row in range(0, rows, step):
            yield Box((first + row, *offset), (min(step, rows - row), *shape))

    def cut(self, start: int, stop: int) -> Iterator["Box"]:
        """Elements `start` to `stop` of this box in row-major order, as consecutive boxes.

        For a matrix that is at most three: the end of a row, whole rows, the start of a row.
        """
        if start >= stop:
            return
        if not self.shape:
            yield self
            return
        row = Box(self.offset[1:], self.shape[1:])
        while start < stop:
            number, column = divmod(start, row.volume)
            if column == 0 and stop - start >= row.volume:
                rows, parts = (stop - start) // row.volume, [row]
            else:
                rows, parts = 1, list(row.cut(column, min(row.volume, column + stop - start)))
            for part in parts:
                yield Box((self.offset[0] + number, *part.offset), (rows, *part.shape))
                start += rows * part.volume
