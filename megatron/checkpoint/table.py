"""The table that says where in the unsharded model each stored slice belongs.

Under ZeRO a large job stores millions of slices, and a rank needs a few hundred. So the table is
binary, sorted by each tensor's first dimension, and cut into pages that are read one by one. The
manifest lists only the pages.
"""

import functools
import json
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from megatron.parallel.boxes import Box, Shape

_SLICES_A_PAGE = 256
#: A slice's record is its rank, its checksum, its offset and its shape, in numbers of this type.
_NUMBER = np.dtype("<u4")


class Slice(NamedTuple):
    """A stored box of a global tensor, and the rank whose file has it."""

    rank: int
    box: Box
    crc32: int


class Page(NamedTuple):
    """Some records of one tensor's slices, which lie in its rows from `start` up to `stop`."""

    start: int
    stop: int
    #: Where it is in the table, in bytes.
    position: int
    size: int
    crc32: int

    def may_overlap(self, box: Box) -> bool:
        return not box.shape or self.start - box.shape[0] < box.offset[0] < self.stop


@dataclass(frozen=True)
class StoredTensor:
    """A global tensor's shape, and the pages of the slices that cover it."""

    shape: Shape
    #: By kind of state: the weight itself, and each of the optimizer's moments.
    kinds: dict[str, list[Page]]


#: Name, global shape, kind of state and slice.
Entry = tuple[str, Shape, str, Slice]


class Listing(NamedTuple):
    """A rank's entries, packed so that those of thousands are quick to gather and to merge."""

    #: Which tensors the records are of. Most ranks share theirs with others.
    contents: bytes
    records: bytes

    @classmethod
    def of(cls, entries: Iterable[Entry]) -> "Listing":
        numbers: dict[tuple[str, Shape, str], list[int]] = defaultdict(list)
        for name, shape, kind, (rank, box, crc32) in entries:
            numbers[name, shape, kind] += rank, crc32, *box.offset, *box.shape
        contents = [[*key, _NUMBER.itemsize * len(each)] for key, each in numbers.items()]
        records = np.array([n for each in numbers.values() for n in each], _NUMBER)
        return cls(zlib.compress(json.dumps(contents).encode()), records.tobytes())


def drained(listings: list[Listing]) -> Iterator[Listing]:
    """Empties the list as it goes, so that the records are never in memory twice."""
    listings.reverse()
    while listings:
        yield listings.pop()


def write_table(file: IO[bytes], listings: Iterable[Listing]) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for (name, shape, kind), content in _merged(listings).items():
        records, pages = _records(content, len(shape)), []
        starts, stops = _rows(records, len(shape))
        order = np.argsort(starts, kind="stable")
        for first in range(0, len(order), _SLICES_A_PAGE):
            chosen = order[first : first + _SLICES_A_PAGE]
            page, rows = records[chosen].tobytes(), (starts[chosen[0]], stops[chosen].max())
            pages.append(Page(int(rows[0]), int(rows[1]), file.tell(), len(page), zlib.crc32(page)))
            file.write(page)
        tensors.setdefault(name, StoredTensor(shape, {})).kinds[kind] = pages
    return tensors


def slices_in(page: bytes, box: Box) -> Iterator[Slice]:
    """Those of a page's slices that overlap a box."""
    ndim = len(box.shape)
    records = _records(page, ndim).astype(np.int64)
    offsets, shapes = records[:, 2 : 2 + ndim], records[:, 2 + ndim :]
    ends = np.minimum(offsets + shapes, np.add(box.offset, box.shape))
    for rank, crc32, *place in records[(np.maximum(offsets, box.offset) < ends).all(1)].tolist():
        yield Slice(rank, Box(tuple(place[:ndim]), tuple(place[ndim:])), crc32)


def _merged(listings: Iterable[Listing]) -> dict[tuple[str, Shape, str], bytearray]:
    merged: dict[tuple[str, Shape, str], bytearray] = defaultdict(bytearray)

    @functools.cache
    def targets(contents: bytes) -> list[tuple[bytearray, int]]:
        listed = json.loads(zlib.decompress(contents))
        return [(merged[name, tuple(shape), kind], size) for name, shape, kind, size in listed]

    for contents, records in listings:
        end = 0
        for target, size in targets(contents):
            target += records[end : (end := end + size)]
    return merged


def _records(content: bytes | bytearray, ndim: int) -> NDArray[np.uint32]:
    return np.frombuffer(content, _NUMBER).reshape(-1, 2 + 2 * ndim)


def _rows(records: NDArray[np.uint32], ndim: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Where each slice starts and stops in the first dimension. A scalar is one row."""
    if not ndim:
        return np.zeros(len(records), np.int64), np.ones(len(records), np.int64)
    starts = records[:, 2].astype(np.int64)
    return starts, starts + records[:, 2 + ndim]
