"""Cuts input files into chunks of whole records, without parsing them."""

import io
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Any, TypeVar

from megatron.config.errors import UserError
from megatron.data.text.compression import decompressed, import_extra
from megatron.data.text.inputs import InputFile
from megatron.data.text.json_array import ArrayFault, array_elements, starts_an_array

CHUNK_BYTES = 1 << 19
MAX_RECORD_BYTES = 256 << 20
_PARQUET_ROWS = 64

Row = tuple[bytes | None, ...]


@dataclass(frozen=True)
class Chunk:
    """A run of whole records from one file: unparsed bytes, or rows of Parquet."""

    file: InputFile
    content: bytes | list[Row]
    size: int
    disk_bytes: int  # the bytes of the file that it came from, for the progress bar
    first_record: int = 1
    lines_from: int = 0  # the byte at which line numbers start, if the span starts inside the file
    is_of_array: bool = False  # whether its lines are the elements of one JSON array

    def locate(self, record: int) -> str:
        """Where a record of this chunk is, for a message. This may read much of the file."""
        number = self.first_record + record
        if self.file.format == "parquet":
            return f"{self.file.path}, row {number}"
        if self.is_of_array:
            return f"{self.file.path}, record {number}"
        if not self.file.by_line:
            return str(self.file.path)
        if self.lines_from:
            with self.file.path.open("rb") as raw:
                for start in range(0, self.lines_from, CHUNK_BYTES):
                    number += raw.read(min(CHUNK_BYTES, self.lines_from - start)).count(b"\n")
        return f"{self.file.path}:{number}"


@dataclass(frozen=True)
class Extent:
    """The lines that start in a short span of a plain file, which any process can read."""

    file: InputFile
    stamp: tuple[int, int]

    @property
    def size(self) -> int:
        return len(self.file.span)

    def chunks(self) -> list[Chunk]:
        chunks = list(_read_bytes(self.file))
        if _stamp(self.file.path) != self.stamp:
            raise UserError(
                f"{self.file.path} changed while it was read. Run again when it is whole."
            )
        return chunks


Piece = TypeVar("Piece", bound=Chunk | Extent)


def read_batches(files: Iterable[InputFile], keys: Sequence[str]) -> Iterator[list[Chunk]]:
    """The files' chunks in order, with small ones gathered.

    Without `keys`, a Parquet file gives its whole rows, as lines of JSON.
    """
    return _gathered(chunk for file in files for chunk in _read(file, keys))


def plan_batches(files: Iterable[InputFile], keys: Sequence[str]) -> Iterator[list[Chunk | Extent]]:
    """As `read_batches`, but what a worker can read by itself is left to `read_planned`."""
    return _gathered(piece for file in files for piece in _plan(file, keys))


def read_planned(batch: Iterable[Chunk | Extent]) -> Iterator[Chunk]:
    for piece in batch:
        yield from piece.chunks() if isinstance(piece, Extent) else [piece]


def _gathered(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch: list[Piece] = []
    size = 0
    for piece in pieces:
        batch.append(piece)
        size += piece.size
        if size >= CHUNK_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _plan(file: InputFile, keys: Sequence[str]) -> Iterator[Chunk | Extent]:
    if not _has_extents(file):
        yield from _read(file, keys)
        return
    stamp = _stamp(file.path)
    for start in range(0, len(file.span), CHUNK_BYTES):
        yield Extent(replace(file, span=file.span[start : start + CHUNK_BYTES]), stamp)


def _has_extents(file: InputFile) -> bool:
    if not (file.by_line and file.divisible and file.size > CHUNK_BYTES):
        return False
    with file.path.open("rb") as raw:
        return not (file.format == "jsonl" and starts_an_array(raw))


def _stamp(path: Path) -> tuple[int, int]:
    found = path.stat()
    return found.st_size, found.st_mtime_ns


def _read(file: InputFile, keys: Sequence[str]) -> Iterator[Chunk]:
    return _read_parquet(file, keys) if file.format == "parquet" else _read_bytes(file)


def _read_bytes(file: InputFile) -> Iterator[Chunk]:
    with file.path.open("rb") as raw, decompressed(file, raw) as stream:
        if file.format == "jsonl" and starts_an_array(stream):
            # An array cannot be read from its middle, so the shard with its start takes it all.
            yield from () if file.span.start else _read_array(file, raw, stream)
            return
        if file.by_line:
            yield from _read_lines(file, raw, stream)
            return
        content = b"".join(_read_at_most(stream, MAX_RECORD_BYTES + 1))
        if len(content) > MAX_RECORD_BYTES:
            raise _too_large(str(file.path), "Split the file, or add --text-unit line.")
        yield Chunk(file, content, len(content), file.size)


def _read_at_most(stream: io.BufferedIOBase, limit: int) -> Iterator[bytes]:
    while block := stream.read(min(CHUNK_BYTES, limit)):
        limit -= len(block)
        yield block


def _read_lines(
    file: InputFile, raw: io.BufferedIOBase, stream: io.BufferedIOBase
) -> Iterator[Chunk]:
    if file.span.start:
        raw.seek(file.span.start - 1)
        # The rest of this line is the previous span's. It may run past all of this one.
        raw.readline(min(len(file.span) + 1, MAX_RECORD_BYTES))
    origin = position = raw.tell() if raw.seekable() else 0
    ends_early = file.span.stop < file.size
    line, content = 1, b""
    while True:
        wanted = min(CHUNK_BYTES, max(file.span.stop - position, 0)) if ends_early else CHUNK_BYTES
        if not (block := stream.read(wanted)):
            return
        rest = b"" if block.endswith(b"\n") else stream.readline(MAX_RECORD_BYTES)
        previous, position = position, raw.tell() if raw.seekable() else 0
        # Lines are counted only when more follow, so never in an extent.
        line, content = line + content.count(b"\n"), block + rest
        chunk = Chunk(file, content, len(content), position - previous, line, origin)
        if len(rest) == MAX_RECORD_BYTES:
            place = chunk.locate(block.count(b"\n"))
            raise _too_large(place, "Put each document on a line of its own.")
        yield chunk


def _read_array(
    file: InputFile, raw: io.BufferedIOBase, stream: io.BufferedIOBase
) -> Iterator[Chunk]:
    number, position = 1, 0
    try:
        for elements in array_elements(stream, CHUNK_BYTES, MAX_RECORD_BYTES):
            lines = b"\n".join(elements)
            previous, position = position, raw.tell() if raw.seekable() else 0
            yield Chunk(file, lines, len(lines), position - previous, number, is_of_array=True)
            number += len(elements)
    except ArrayFault as fault:
        raise UserError(
            f"{file.path} starts as a JSON array, but at record {number} {fault}. Fix it."
        ) from None


def _too_large(place: str, fix: str) -> UserError:
    return UserError(f"{place} is a document of over {MAX_RECORD_BYTES >> 20} MiB. {fix}")


def _read_parquet(file: InputFile, keys: Sequence[str]) -> Iterator[Chunk]:
    arrow, parquet = import_extra("pyarrow"), import_extra("pyarrow.parquet")
    try:
        with parquet.ParquetFile(file.path, buffer_size=CHUNK_BYTES, pre_buffer=False) as table:
            columns = [_text_column(file, table.schema_arrow, key) for key in keys]
            sizes = [table.metadata.row_group(n).num_rows for n in range(table.num_row_groups)]
            total = sum(sizes) or 1
            for group, row in enumerate(accumulate(sizes[:-1], initial=0)):
                # For sharding, rows count as spread evenly over the file's bytes.
                if not sizes or row * file.size // total not in file.span:
                    continue
                wanted = columns or None
                for batch in table.iter_batches(_PARQUET_ROWS, [group], wanted, use_threads=False):
                    texts = [batch[name].cast(arrow.large_binary()).to_pylist() for name in columns]
                    rows = list(zip(*texts, strict=True)) if keys else _as_json(batch.to_pylist())
                    yield Chunk(file, rows, batch.nbytes, len(batch) * file.size // total, row + 1)
                    row += len(batch)
    except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
        cause = " ".join(str(error).split())
        raise UserError(f"{file.path} is not readable Parquet ({cause}) Fetch it again.") from None


def _as_json(rows: list[Any]) -> bytes:
    return "\n".join(json.dumps(_without_nulls(row), default=_as_text) for row in rows).encode()


def _without_nulls(value: Any) -> Any:
    """Drop the nulls that Parquet puts where a row lacks a field that other rows have."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _as_text(value: object) -> str:
    """A cell as text. Bytes that are not UTF-8 become lone surrogates, which the parser refuses."""
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)


def find_key(names: Iterable[str], key: str) -> str | None:
    """The name that is `key`, or else the only name that differs from it in letter case alone."""
    spellings = [name for name in names if name.lower() == key.lower()]
    if key in spellings:
        return key
    return spellings[0] if len(spellings) == 1 else None


def _text_column(file: InputFile, schema: Any, key: str) -> str:
    texts = [
        column.name
        for column in schema
        if "string" in str(column.type) or "binary" in str(column.type)
        if not column.type.num_fields
    ]
    if name := find_key(texts, key):
        return name
    raise UserError(
        f"{file.path} has no text column {key!r}. Set --json-keys to one of: "
        f"{', '.join(texts) or '(it has none)'}."
    )
