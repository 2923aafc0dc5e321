"""The JSON file that says where in the unsharded model each stored slice belongs."""

import json
import math
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from torch import Tensor

from megatron.config.errors import UserError
from megatron.data.files import JSON, digest, read_json_object
from megatron.parallel.boxes import Box, Shape

MANIFEST = "manifest.json"
TOKENIZER_FOLDER = "tokenizer"
VERSION = 2
_FORMAT = "megatron3d"


class Damaged(UserError):
    """A checkpoint's file is missing or corrupt, so loading may fall back to an earlier one."""

    def __init__(self, file: Path, how: str) -> None:
        super().__init__(file, how)
        self.file, self.finding = file, f"{file} is damaged: {how}"

    def __str__(self) -> str:
        return f"{self.finding}. Restore it, or use another checkpoint."


class Slice(NamedTuple):
    """A stored box of a global tensor, and the rank whose file has it."""

    rank: int
    box: Box
    crc32: int


@dataclass(frozen=True)
class StoredTensor:
    """A global tensor's shape, and the slices that cover it."""

    shape: Shape
    #: By kind of state: the weight itself, and each of the optimizer's moments.
    slices: dict[str, list[Slice]]


@dataclass(frozen=True)
class Manifest:
    """The contents of manifest.json."""

    #: The run's settings and counters, which only the training layer interprets.
    run: JSON
    tensors: dict[str, StoredTensor]

    def ranks(self) -> set[int]:
        """The ranks whose files hold a slice."""
        of_kinds = (slices for tensor in self.tensors.values() for slices in tensor.slices.values())
        return {each.rank for slices in of_kinds for each in slices}

    def to_bytes(self) -> bytes:
        tensors = {
            name: {
                "shape": tensor.shape,
                "slices": {
                    kind: [[each.rank, *each.box, each.crc32] for each in slices]
                    for kind, slices in tensor.slices.items()
                },
            }
            for name, tensor in self.tensors.items()
        }
        content = {"run": self.run, "tensors": tensors}
        header = {"format": _FORMAT, "version": VERSION, "checksum": digest(content)}
        return json.dumps(header | content).encode()

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            stored = read_json_object(path)
        except FileNotFoundError:
            raise Damaged(path, "the file is missing") from None
        except UserError:
            raise Damaged(path, "it is not a JSON object") from None
        if stored.get("format") != _FORMAT or not isinstance(stored.get("version"), int):
            if rank_file(path.parent, 0).exists():
                raise Damaged(path, "it does not state its format")
            raise UserError(f"{path} is not the manifest of a megatron3d checkpoint. Check --load.")
        if stored["version"] > VERSION:
            raise UserError(f"a newer megatron3d wrote {path.parent}. Upgrade to read it.")
        if stored.get("checksum") != digest({key: stored.get(key) for key in ("run", "tensors")}):
            raise Damaged(path, "it does not match its checksum")
        tensors = {name: _stored_tensor(entry) for name, entry in stored["tensors"].items()}
        for name, tensor in tensors.items():
            for kind, slices in tensor.slices.items():
                if sum(each.box.volume for each in slices) != math.prod(tensor.shape):
                    raise Damaged(path, f"its slices do not cover the {kind} of {name}")
        return cls(stored["run"], tensors)


def rank_file(folder: Path, rank: int) -> Path:
    return folder / f"rank_{rank:05d}.safetensors"


def slice_key(kind: str, name: str, box: Box) -> str:
    return f"{kind}/{name}@{','.join(map(str, box.offset))}"


def checksum(values: Tensor, so_far: int = 0) -> int:
    return zlib.crc32(values.numpy().reshape(-1).data, so_far)


def _stored_tensor(entry: JSON) -> StoredTensor:
    slices = {
        kind: [Slice(rank, Box(tuple(at), tuple(size)), crc) for rank, at, size, crc in rows]
        for kind, rows in entry["slices"].items()
    }
    return StoredTensor(tuple(entry["shape"]), slices)
