"""A rank's safetensors file.

It is written here and not by the library, which holds the GIL throughout, wants every tensor on the
host at once, and hides why a write failed.
"""

import json
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from megatron.checkpoint.manifest import Damaged, Slice, checksum, rank_file, slice_key
from megatron.data.files import flush_to_disk
from megatron.parallel.group import Group
from megatron.parallel.weight import Piece

#: Each with its kind of state: the weight itself, or one of the optimizer's moments.
Pieces = Sequence[tuple[str, Piece]]


def write_slices(folder: Path, ranks: Group, pieces: Pieces) -> list[Slice]:
    path, slices = rank_file(folder, ranks.rank), []
    try:
        with path.open("wb") as file:
            file.write(_header(pieces))
            for _, piece in pieces:
                values = piece.values.to("cpu", torch.float32)
                file.write(values.numpy().reshape(-1).data)
                slices.append(Slice(ranks.rank, piece.box, checksum(values)))
                ranks.pulse.beat()
            flush_to_disk(file)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    return slices


def read_slice(folder: Path, kind: str, name: str, stored: Slice) -> Tensor:
    path = rank_file(folder, stored.rank)
    try:
        # safetensors calls any file that it may not open missing; Python gives the cause.
        with path.open("rb"), safe_open(path, "pt") as file:
            values = file.get_tensor(slice_key(kind, name, stored.box))
    except SafetensorError as error:
        raise Damaged(path, str(error)) from None
    is_as_stated = values.dtype == torch.float32 and values.shape == stored.box.shape
    if not is_as_stated or checksum(values) != stored.crc32:
        raise Damaged(path, f"the {kind} of {name} does not match its checksum")
    return values


def _header(pieces: Pieces) -> bytes:
    table, end = {}, 0
    for kind, (name, _, box, _) in pieces:
        start, end = end, end + 4 * box.volume
        entry = {"dtype": "F32", "shape": box.shape, "data_offsets": (start, end)}
        table[slice_key(kind, name, box)] = entry
    text = json.dumps(table).encode()
    text += b" " * (-len(text) % 8)  # so that the values are aligned when mapped
    return len(text).to_bytes(8, "little") + text
