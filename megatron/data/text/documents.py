"""Parses chunks into documents, and says what is wrong with each bad record."""

import io
import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from operator import itemgetter
from typing import Any

from megatron.config.errors import UserError
from megatron.config.preprocess import InputConfig
from megatron.data.text.chunks import Chunk, Row, find_key

Texts = Sequence[str]  # one for each of --json-keys


class BadRecordError(Exception):
    """A record that is no document. Skips are counted by `reason`; `detail` helps to mend it."""

    def __init__(self, reason: str, detail: str) -> None:
        self.reason, self.detail = reason, detail


class DocumentParser:
    """Turns chunks into documents. It refuses a bad record, or counts it in `skipped`."""

    def __init__(self, config: InputConfig) -> None:
        import orjson  # Post-training shares this module, and must not need it.

        self._config, self._loads = config, orjson.loads
        self.skipped: Counter[str] = Counter()

    def parse(self, chunk: Chunk) -> Iterator[tuple[int, Texts]]:
        """The chunk's documents, each with its record's number in the chunk."""
        records, parse = self._records(chunk)
        if chunk.file.format == "jsonl" and (documents := self._parse_clean_json(records)):
            yield from enumerate(documents)
            return
        for number, record in enumerate(records):
            try:
                if texts := parse(record):
                    yield number, texts
            except UnicodeDecodeError as error:
                detail = f"byte {error.start + 1}; save the file as UTF-8"
                self.reject(chunk, number, BadRecordError("invalid UTF-8", detail))
            except BadRecordError as error:
                self.reject(chunk, number, error)

    def reject(self, chunk: Chunk, number: int, error: BadRecordError) -> None:
        if not self._config.skip_bad_lines:
            raise UserError(
                f"{chunk.locate(number)}: {error.reason} ({error.detail}). Fix it, or add "
                "--skip-bad-lines."
            ) from None
        self.skipped[error.reason] += 1

    def _records(self, chunk: Chunk) -> tuple[Sequence[Any], Callable[[Any], Texts]]:
        if isinstance(chunk.content, list):
            return chunk.content, self._parse_row
        if chunk.file.format == "text" and not self._config.input_format:
            self._refuse_json_lines(chunk, chunk.content)
        if not chunk.file.by_line:
            return [chunk.content], _parse_text_file
        parse = self._parse_json if chunk.file.format == "jsonl" else _parse_text_line
        return _lines(chunk.content), parse

    def _refuse_json_lines(self, chunk: Chunk, content: bytes) -> None:
        """Refuse a .txt file of JSON lines. Megatron reads any file as those, so they exist."""
        if chunk.first_record > 1 or chunk.lines_from:
            return
        with suppress(BadRecordError, UnicodeDecodeError):
            if self._parse_json(io.BytesIO(content).readline()):
                raise UserError(
                    f"{chunk.file.path} is named as plain text, but starts with a JSON record. "
                    "Add --input-format jsonl, or --input-format text."
                )

    def _parse_clean_json(self, lines: Sequence[bytes]) -> list[Texts]:
        """Every line's texts, or none if any line is odd. orjson is three times as fast as json."""
        try:
            records = list(map(self._loads, lines))
            by_key = [list(map(itemgetter(key), records)) for key in self._config.json_keys]
        except (ValueError, KeyError, TypeError):
            return []
        return list(zip(*by_key, strict=True)) if set(map(type, chain(*by_key))) == {str} else []

    def _parse_json(self, line: bytes) -> Texts:
        """Python's parser judges a line that orjson does not find clean."""
        if clean := self._parse_clean_json([line]):
            return clean[0]
        if (record := json_object(line)) is None:
            return []
        return [_json_text(record, key) for key in self._config.json_keys]

    def _parse_row(self, row: Row) -> Texts:
        if None in row:
            raise BadRecordError("not text", f"{self._config.json_keys[row.index(None)]!r} is null")
        return [cell.decode() for cell in row if cell is not None]


def _lines(content: bytes) -> list[bytes]:
    """Without a carriage return, `readlines` finds the same lines in half the time."""
    return content.splitlines() if b"\r" in content else io.BytesIO(content).readlines()


def json_object(line: bytes) -> dict[str, Any] | None:
    """The JSON object on a line, or None if the line is blank."""
    source = _decode_line(line)
    if not source or source.isspace():
        return None
    try:
        record = json.loads(source)
    except (ValueError, RecursionError) as error:
        where = f"column {error.colno}; " if isinstance(error, json.JSONDecodeError) else ""
        raise BadRecordError("invalid JSON", f"{where}a line must be one object") from None
    if not isinstance(record, dict):
        raise BadRecordError("not a JSON object", 'a line must be one {"text": "..."}')
    return record


def _json_text(record: dict[str, Any], key: str) -> str:
    name = key if key in record else find_key(record, key)
    if name is None:
        names = ", ".join(map(repr, record)) or "none"
        raise BadRecordError("missing key", f"--json-keys wants {key!r}; it has {names:.200}")
    text = record[name]
    if not isinstance(text, str):
        shown = "null" if text is None else f"of type {type(text).__name__}"
        raise BadRecordError("not text", f"{key!r} is {shown}")
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError as error:
        raise BadRecordError("lone surrogate", f"character {error.start + 1} of {key!r}") from None
    return text


def _decode_line(line: bytes) -> str:
    """A line as text. Any line may have a byte-order mark, since people join files with `cat`."""
    return line.decode().removeprefix("\ufeff").removesuffix("\n")


def _parse_text_line(line: bytes) -> Texts:
    text = _decode_line(line)
    return [text] if text.strip() else []


def _parse_text_file(content: bytes) -> Texts:
    return [io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig").read()]


def describe_skipped(skipped: Counter[str]) -> str:
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in sorted(skipped.items()))
    return f"skipped {skipped.total():,}: {reasons}"


def no_text_error(skipped: Counter[str]) -> UserError:
    counts = f" ({describe_skipped(skipped)})" if skipped else ""
    return UserError(f"the input has no text{counts}. Check --input and --json-keys.")
