"""The JSON file that describes a checkpoint: its run, its tensors and the pages of its table."""

import io
import json
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from torch import Tensor

from megatron.checkpoint.table import Listing, Page, Slice, StoredTensor, write_table
from megatron.config.errors import UserError
from megatron.data.files import JSON, digest, read_json_object
from megatron.parallel.boxes import Box

MANIFEST = "manifest.json"
TABLE = "slices.bin"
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


@dataclass(frozen=True)
class Manifest:
    """The contents of manifest.json."""

    #: The run's settings and counters, which only the training layer interprets.
    run: JSON
    tensors: dict[str, StoredTensor]
    #: How many ranks saved a file.
    ranks: int
    #: Format 1 lists the slices themselves, of which a table is then made in memory.
    table: bytes | None = None

    def to_bytes(self) -> bytes:
        tensors = {name: {"shape": t.shape, "pages": t.kinds} for name, t in self.tensors.items()}
        content = {"run": self.run, "tensors": tensors, "ranks": self.ranks}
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
        content = {key: stored[key] for key in ("run", "tensors", "ranks") if key in stored}
        if stored.get("checksum") != digest(content):
            raise Damaged(path, "it does not match its checksum")
        if "ranks" not in stored:
            return cls(stored["run"], *_of_format_1(stored["tensors"]))
        tensors = {name: _stored_tensor(entry) for name, entry in stored["tensors"].items()}
        return cls(stored["run"], tensors, stored["ranks"])


def rank_file(folder: Path, rank: int) -> Path:
    return folder / rank_file_name(rank)


def rank_file_name(rank: int) -> str:
    return f"rank_{rank:05d}.safetensors"


def slice_key(kind: str, name: str, box: Box) -> str:
    return f"{kind}/{name}@{','.join(map(str, box.offset))}"


def checksum(values: Tensor, so_far: int = 0) -> int:
    return zlib.crc32(values.numpy().reshape(-1).data, so_far)


def _stored_tensor(entry: JSON) -> StoredTensor:
    kinds = {kind: [Page(*page) for page in pages] for kind, pages in entry["pages"].items()}
    return StoredTensor(tuple(entry["shape"]), kinds)


def _of_format_1(tensors: JSON) -> tuple[dict[str, StoredTensor], int, bytes]:
    entries = [
        (name, tuple(tensor["shape"]), kind, Slice(rank, Box(offset, shape), crc32))
        for name, tensor in tensors.items()
        for kind, slices in tensor["slices"].items()
        for rank, offset, shape, crc32 in slices
    ]
    ranks, table = 1 + max((each.rank for *_, each in entries), default=-1), io.BytesIO()
    return write_table(table, [Listing.of(entries)]), ranks, table.getvalue()
