"""The slices in a rank's file."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from megatron.checkpoint.manifest import Damaged, Slice, checksum, rank_file, slice_key
from megatron.checkpoint.tensor_file import write_tensors
from megatron.parallel.boxes import Box
from megatron.parallel.group import Group
from megatron.parallel.placement import Shard

#: Shards, each with its kind of state: the weight itself, or one of the optimizer's moments.
Shards = Sequence[tuple[str, Shard]]
#: Gives the values of a named tensor within a box.
Read = Callable[[str, Box], Tensor]


def write_slices(
    folder: Path, ranks: Group, shards: Shards, read: Read | None = None
) -> list[Slice]:
    """Write this rank's file. With `read`, each shard's values are fetched when they are due."""
    slices = []

    def values() -> Iterator[Tensor]:
        for _, (name, _, box, own) in shards:
            stored = (read(name, box) if read else own).to("cpu", torch.float32).contiguous()
            slices.append(Slice(ranks.rank, box, checksum(stored)))
            ranks.heartbeat.beat()
            yield stored

    shapes = {slice_key(kind, shard.name, shard.box): shard.box.shape for kind, shard in shards}
    write_tensors(rank_file(folder, ranks.rank), shapes, torch.float32, values())
    return slices


def check_slice(folder: Path, kind: str, name: str, stored: Slice) -> None:
    crc32 = 0
    for band in stored.box.bands():
        crc32 = checksum(read_slice(folder, kind, name, stored, band), crc32)
    if crc32 != stored.crc32:
        path = rank_file(folder, stored.rank)
        raise Damaged(path, f"the {kind} of {name} does not match its checksum")


def read_slice(folder: Path, kind: str, name: str, stored: Slice, part: Box) -> Tensor:
    """A part of a stored slice, memory-mapped and not compared with its checksum."""
    path, key = rank_file(folder, stored.rank), slice_key(kind, name, stored.box)
    try:
        # safetensors calls any file that it may not open missing; Python gives the cause.
        with path.open("rb"), safe_open(path, "pt") as file:
            values = file.get_tensor(key)
    except SafetensorError as error:
        raise Damaged(path, str(error)) from None
    if values.dtype != torch.float32 or values.shape != stored.box.shape:
        raise Damaged(path, f"the {kind} of {name} has another shape than its manifest says")
    return values[part.within(stored.box)]
