"""Megatron's token files.

PREFIX.bin is all ids back to back. PREFIX.idx is a header, each sequence's length (int32) and
byte offset (int64), then the sequence count at each document's end (int64, after a 0).
PREFIX.meta.json is ours, and optional: it says which tokenizer made the ids.
"""

import hashlib
import json
import os
import shutil
import struct
import sys
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path
from typing import IO, Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from megatron import _native
from megatron.config.errors import UserError, describe
from megatron.data.files import JSON, map_bytes, read_json_object, with_ending
from megatron.data.outputs import publish_files, refuse_early

_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype code, sequences, documents + 1
_MAGIC = b"MMIDIDX\0\0"
_LAZY_MAGIC = b"TNTIDX\0\0"
_DTYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}
_METADATA = ".meta.json"
_VERSION_KEY, _METADATA_VERSION = "megatron3d_format", 1
_CHUNK = 1 << 18  # elements held in memory while copying
_WRITE_BEHIND = 1 << 22  # tokens between two nudges to the disk
_PROBES, _PROBE_LENGTH = 32, 128
_MISPLACED = ".idx has offsets that do not follow from its lengths"


def token_dtype(vocab_size: int) -> np.dtype[Any]:
    return np.dtype(np.uint16 if vocab_size < 65500 else np.int32)


def bare_prefix(path: Path) -> Path:
    """PREFIX for the PREFIX.bin or PREFIX.idx that shell completion and globs give."""
    names_file = path.suffix in (".bin", ".idx") and not with_ending(path, ".idx").exists()
    return path.with_suffix("") if names_file else path


class IndexedDataset:
    """A .bin and .idx pair, checked and memory-mapped."""

    def __init__(self, prefix: Path, scan: bool = True) -> None:
        """Without `scan`, only the header is read and checked."""
        self.prefix = bare_prefix(prefix)
        #: The .idx and the .bin.
        self.paths = with_ending(self.prefix, ".idx"), with_ending(self.prefix, ".bin")
        index, self._data = map(self._map, self.paths)
        dtype, sequences, bounds = self._read_header()
        self.offsets_at = _HEADER.size + 4 * sequences
        bounds_at = self.offsets_at + 8 * sequences
        end = bounds_at + 8 * bounds
        if len(index) not in (end, end + sequences):  # Multimodal files add a byte a sequence.
            raise self._damaged(f".idx has {len(index):,} bytes, but its header implies {end:,}")
        self.is_multimodal = len(index) > end
        self.lengths = index[_HEADER.size : self.offsets_at].view(np.int32)
        self.offsets = index[self.offsets_at : bounds_at].view(np.int64)
        self.document_ends = index[bounds_at:end].view(np.int64)[1:]
        whole = len(self._data) - len(self._data) % dtype.itemsize
        self.tokens: NDArray[np.integer] = self._data[:whole].view(dtype)
        if scan:
            self.scan()

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, sequence: int) -> NDArray[np.integer]:
        start = self.offsets[sequence] // self.tokens.itemsize
        return self.tokens[start : start + self.lengths[sequence]]

    def scan(self) -> None:
        """Check every length and offset against each other, and against the size of .bin."""
        size = _native.packed_size(self.lengths, self.offsets, self.tokens.itemsize)
        if size < 0:
            raise self._damaged(_MISPLACED)
        if size != (found := len(self._data)):
            raise self._damaged(f".bin has {found:,} bytes, but its .idx describes {size:,}")

    def spans(self, sequences: NDArray[np.integer]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Each sequence's first token and length, checked, since the scan may be long ago."""
        offsets, lengths = self.offsets[sequences], self.lengths[sequences].astype(np.int64)
        last = len(self) - 1
        following = self.offsets[np.minimum(sequences + 1, last)]
        ends = np.where(sequences == last, len(self._data), following)
        if (offsets + lengths * self.tokens.itemsize != ends).any():
            raise self._damaged(_MISPLACED)
        return offsets // self.tokens.itemsize, lengths

    @property
    def probe(self) -> NDArray[np.int64]:
        """A few runs of tokens from all over the file, which may be too large to read."""
        starts = len(self.tokens) * np.arange(_PROBES) // _PROBES
        places = (starts[:, None] + np.arange(_PROBE_LENGTH)).ravel()
        return self.tokens[places[places < len(self.tokens)]].astype(np.int64)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of every length and the probe, which identifies the data wherever it is stored."""
        state = hashlib.sha256(self.lengths.view(np.uint8).data)
        state.update(self.probe.data)
        return state.hexdigest()[:32]

    @cached_property
    def metadata(self) -> dict[str, JSON]:
        """PREFIX.meta.json, or nothing if it is missing, another tool's, or out of date."""
        path = with_ending(self.prefix, _METADATA)
        metadata = read_json_object(path) if path.exists() else {}
        if metadata.get(_VERSION_KEY, 0) > _METADATA_VERSION:
            raise UserError(f"a newer megatron3d wrote {path}. Upgrade to read it.")
        counts = metadata.get("sequences"), metadata.get("tokens")
        is_current = _VERSION_KEY in metadata and counts == (len(self), len(self.tokens))
        return metadata if is_current else {}

    def _map(self, path: Path) -> NDArray[np.uint8]:
        try:
            return map_bytes(path)
        except OSError as error:
            fix = "Give the path of a .bin and .idx pair, which `megatron preprocess` makes."
            if with_ending(self.prefix, "_text_document.idx").exists():
                fix = f"Did you mean {self.prefix}_text_document?"
            raise UserError(f"{describe(error)}. {fix}") from None

    def _read_header(self) -> tuple[np.dtype[Any], int, int]:
        with self.paths[0].open("rb", buffering=0) as index:
            header = index.read(_HEADER.size)
        if header.startswith(_LAZY_MAGIC):
            raise self._damaged(".idx is in the old lazy format, which GPT training cannot use")
        if len(header) < _HEADER.size or not header.startswith(_MAGIC):
            raise self._damaged(".idx is not a Megatron index")
        _, version, code, sequences, bounds = _HEADER.unpack(header)
        if version != 1:
            raise self._damaged(f".idx has version {version}, and only 1 is known")
        if code not in _DTYPES:
            raise self._damaged(f".idx has dtype code {code}, which is no type of token ids")
        return np.dtype(_DTYPES[code]), sequences, bounds

    def _damaged(self, fault: str) -> UserError:
        return UserError(f"{self.prefix}{fault}. Copy both files again, or preprocess again.")


class _Uncommitted(Exception):
    """A writer was left before its `commit`."""


class IndexedWriter:
    """Writes a dataset in constant memory. Nothing at the prefix changes before `commit`."""

    def __init__(self, prefix: Path, dtype: DTypeLike, overwrite: bool = False) -> None:
        self.prefix = prefix
        self.dtype = np.dtype(dtype)
        self.sequences = self.documents = self.tokens = 0
        self._overwrite = overwrite

    def __enter__(self) -> Self:
        # Without an index the other files are no dataset, so it is the last.
        paths = [with_ending(self.prefix, ending) for ending in (".bin", _METADATA, ".idx")]
        with ExitStack() as stack:
            publishing = publish_files(paths, overwrite=self._overwrite, sidecar=paths[1])
            self._data, self._metadata, self._index = (
                stack.enter_context(draft.open("w+b")) for draft in stack.enter_context(publishing)
            )
            self._ends = stack.enter_context(tempfile.TemporaryFile(dir=self.prefix.parent))
            self._index.write(bytes(_HEADER.size))
            self._open = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        """Discard uncommitted drafts, which `publish_files` does when its block raises."""
        with suppress(_Uncommitted), self._open:
            raise _Uncommitted

    def add(self, tokens: NDArray[np.integer], lengths: ArrayLike) -> None:
        """Append documents of one sequence each, given back to back."""
        lengths = np.asarray(lengths)
        self._append(tokens, lengths, np.arange(1, len(lengths) + 1))

    def add_dataset(self, dataset: IndexedDataset) -> None:
        self._append(dataset.tokens, dataset.lengths, dataset.document_ends)

    def commit(self, **metadata: JSON) -> None:
        self._finish_index()
        counts = {"sequences": self.sequences, "tokens": self.tokens}
        record = {_VERSION_KEY: _METADATA_VERSION, **counts, **metadata}
        self._metadata.write(json.dumps(record, indent=2).encode() + b"\n")
        self._open.close()

    def _append(self, tokens: NDArray[Any], lengths: NDArray[Any], ends: NDArray[Any]) -> None:
        for start in range(0, len(ends), _CHUNK):
            self._ends.write((ends[start : start + _CHUNK] + self.sequences).data)
        _write_as(self._index, lengths, np.dtype(np.int32))
        _write_as(self._data, tokens, self.dtype)
        if not self._overwrite and self.tokens < _CHUNK <= self.tokens + len(tokens):
            refuse_early(Path(self._data.name), with_ending(self.prefix, ".bin"))
        if sys.platform == "linux" and self.tokens % _WRITE_BEHIND + len(tokens) >= _WRITE_BEHIND:
            # The disk then works while we do, and `commit` has little left to wait for.
            os.posix_fadvise(self._data.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        self.sequences += len(lengths)
        self.documents += len(ends)
        self.tokens += len(tokens)

    def _finish_index(self) -> None:
        index, end = self._index, 0
        for first in range(0, self.sequences, _CHUNK):
            index.seek(_HEADER.size + 4 * first)
            lengths = np.frombuffer(index.read(4 * min(_CHUNK, self.sequences - first)), np.int32)
            sizes = lengths.astype(np.int64) * self.dtype.itemsize
            index.seek(_HEADER.size + 4 * self.sequences + 8 * first)
            index.write((end + np.cumsum(sizes) - sizes).data)
            end += int(sizes.sum())
        index.write(bytes(8))
        self._ends.seek(0)
        shutil.copyfileobj(self._ends, index)
        code = next(code for code, name in _DTYPES.items() if name == self.dtype.name)
        index.seek(0)
        index.write(_HEADER.pack(_MAGIC, 1, code, self.sequences, self.documents + 1))


def write_dataset(
    prefix: Path, documents: Iterable[Sequence[int]], dtype: DTypeLike = np.uint16, **metadata: JSON
) -> None:
    """Write documents that are already ids, in place of any dataset at the prefix."""
    with IndexedWriter(prefix, dtype, overwrite=True) as writer:
        for document in documents:
            writer.add(np.array(document, dtype), [len(document)])
        writer.commit(**metadata)


def _write_as(file: IO[bytes], values: NDArray[Any], dtype: np.dtype[Any]) -> None:
    for start in range(0, len(values), _CHUNK):
        file.write(values[start : start + _CHUNK].astype(dtype, copy=False).view(np.uint8).data)
