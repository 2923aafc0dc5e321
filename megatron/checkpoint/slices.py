"""The slices in a rank's file."""

import json
import math
import os
from collections.abc import Callable, Iterator, Sequence
from io import BufferedReader
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from megatron.checkpoint.manifest import Damaged, checksum, rank_file, slice_key
from megatron.checkpoint.table import Entry, Slice
from megatron.checkpoint.tensor_file import write_tensors
from megatron.data.files import open_for_seeking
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
        return open_for_seeking(path)
    except FileNotFoundError:
        raise Damaged(path, "the file is missing") from None


class Header:
    """Where the slices of a rank's file start. An export keeps thousands, so it is kept small."""

    def __init__(self, file: BufferedReader) -> None:
        length, path = int.from_bytes(file.read(8), "little"), Path(file.name)
        try:
            listed = json.loads(file.read(length if length <= _LONGEST_HEADER else 0))
            slices = {key: each for key, each in listed.items() if "dtype" in each}
            keys = [hash((key, each["dtype"], *each["shape"])) for key, each in slices.items()]
            spans = np.array([each["data_offsets"] for each in slices.values()], np.int64)
            starts, ends = spans.reshape(len(keys), 2).T + 8 + length
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError):
            raise Damaged(path, "it has no safetensors header") from None
        if (size := ends.max(initial=8 + length)) != (found := os.fstat(file.fileno()).st_size):
            raise Damaged(path, f"it has {found:,} bytes, and should have {size:,}")
        order = np.argsort(keys)
        self._keys, self._starts = np.array(keys, np.int64)[order], starts[order].clip(0, found)

    def start(self, kind: str, name: str, box: Box) -> int | None:
        """A slice's place in the file. Were two hashes equal, its checksum would show that."""
        key = hash((slice_key(kind, name, box), "F32", *box.shape))
        at = self._keys.searchsorted(key)
        return int(self._starts[at]) if at < len(self._keys) and self._keys[at] == key else None


class RankFile:
    """A rank's open file. The library would map it, and keep all that was read resident."""

    def __init__(self, file: BufferedReader, header: Header) -> None:
        self._file, self._header, self._path = file, header, Path(file.name)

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
        if (start := self._header.start(kind, name, box)) is None:
            raise Damaged(self._path, f"its header misstates the {kind} of {name}")
        skipped = (band.offset[0] - box.offset[0]) * math.prod(box.shape[1:]) if box.shape else 0
        values = torch.empty(band.shape, dtype=torch.float32)
        self._file.seek(start + values.element_size() * skipped)
        if self._file.readinto(values.view(-1).numpy().data) != values.nbytes:
            raise Damaged(self._path, f"it ends within the {kind} of {name}")
        return values
