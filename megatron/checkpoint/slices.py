"""The slices in a rank's file."""

import contextlib
import json
import math
import os
from collections.abc import Callable, Iterator, Sequence
from io import BufferedReader
from pathlib import Path

import torch
from torch import Tensor

from megatron.checkpoint.manifest import Damaged, checksum, rank_file, slice_key
from megatron.checkpoint.table import Entry, Slice
from megatron.checkpoint.tensor_file import write_tensors
from megatron.data.files import JSON
from megatron.parallel.boxes import Box
from megatron.parallel.group import Group
from megatron.parallel.placement import Shard

#: Shards, each with its kind of state: the weight itself, or one of the optimizer's moments.
Shards = Sequence[tuple[str, Shard]]
#: Gives the values of a named tensor within a box.
Read = Callable[[str, Box], Tensor]

#: The safetensors format's limit, in bytes.
_LONGEST_HEADER = 100_000_000


def write_slices(
    folder: Path, ranks: Group, shards: Shards, read: Read | None = None
) -> list[Entry]:
    """Write this rank's file. With `read`, each shard's values are fetched when they are due.

    A large shard becomes several slices, since a slice can only be checked whole.
    """
    bands = [(kind, shard, band) for kind, shard in shards for band in shard.box.bands()]
    entries = []

    def values() -> Iterator[Tensor]:
        for kind, (name, shape, box, own), band in bands:
            part = read(name, band) if read else own[band.within(box)]
            stored = part.to("cpu", torch.float32).contiguous()
            entries.append((name, shape, kind, Slice(ranks.rank, band, checksum(stored))))
            ranks.heartbeat.beat()
            yield stored

    shapes = {slice_key(kind, shard.name, band): band.shape for kind, shard, band in bands}
    write_tensors(rank_file(folder, ranks.rank), shapes, torch.float32, values())
    return entries


def open_part(path: Path) -> BufferedReader:
    """One of a checkpoint's files."""
    try:
        return path.open("rb")
    except FileNotFoundError:
        raise Damaged(path, "the file is missing") from None


class RankFile:
    """A rank's file. The library would map it, and keep all that was read resident."""

    def __init__(self, path: Path) -> None:
        self._path, self._start = path, 0
        self._header: JSON = None

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """The header is parsed only the first time, since an export comes back for each band."""
        with open_part(self._path) as self._file:
            if self._header is None:
                self._read_header()
            yield

    def _read_header(self) -> None:
        file = self._file
        length = int.from_bytes(file.read(8), "little")
        self._start = 8 + length
        try:
            header = json.loads(file.read(length if length <= _LONGEST_HEADER else 0))
            ends = (each["data_offsets"][1] for each in header.values() if "dtype" in each)
            size = self._start + max(ends, default=0)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise Damaged(self._path, "it has no safetensors header") from None
        if size != (found := os.fstat(file.fileno()).st_size):
            raise Damaged(self._path, f"it has {found:,} bytes, and should have {size:,}")
        self._header = header

    def checked(self, kind: str, name: str, stored: Slice) -> Iterator[tuple[Box, Tensor]]:
        """All of a slice, band by band. After the last, it is compared with its checksum."""
        crc32 = 0
        for band in stored.box.bands():
            values = self.rows(kind, name, stored, band)
            crc32 = checksum(values, crc32)
            yield band, values
        if crc32 != stored.crc32:
            raise Damaged(self._path, f"the {kind} of {name} does not match its checksum")

    def rows(self, kind: str, name: str, stored: Slice, band: Box) -> Tensor:
        """Whole rows of a slice, not compared with its checksum."""
        box = stored.box
        match self._header.get(slice_key(kind, name, box)):
            case {"dtype": "F32", "shape": [*shape], "data_offsets": [int(start), _]} if (
                tuple(shape) == box.shape and start >= 0
            ):
                skipped = (band.offset[0] - box.offset[0]) * math.prod(shape[1:]) if shape else 0
            case _:
                raise Damaged(self._path, f"its header misstates the {kind} of {name}")
        values = torch.empty(band.shape, dtype=torch.float32)
        self._file.seek(self._start + start + values.element_size() * skipped)
        if self._file.readinto(values.view(-1).numpy().data) != values.nbytes:
            raise Damaged(self._path, f"it ends within the {kind} of {name}")
        return values
