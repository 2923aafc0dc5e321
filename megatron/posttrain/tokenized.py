"""A JSONL file, tokenized once into memory-mapped files beside the index caches."""

import contextlib
import itertools
import shutil
import tempfile
import zlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from megatron.config.errors import UserError
from megatron.data.chat import Chat
from megatron.data.files import digest, lock
from megatron.data.indexed import IndexedDataset, IndexedWriter
from megatron.data.text.chunks import read_batches
from megatron.data.text.documents import BadRecordError, json_object
from megatron.data.text.inputs import jsonl_file
from megatron.posttrain.records import Form, lowered
from megatron.posttrain.rows import Codes

_VERSION = 1
_PREFIX = "codes"


class Reading(NamedTuple):
    path: Path
    form: Form
    #: The shares of --stage-split, and which of them to take.
    stage: tuple[tuple[float, ...], int] | None
    skips_bad_lines: bool


def tokenized(reading: Reading, chat: Chat, cache: Path) -> IndexedDataset:
    """Its metadata's `notes` count what was cut, dropped or skipped."""
    tokenizer, (path, *how), status = chat.tokenizer, reading, reading.path.stat()
    of_file = str(path.resolve()), status.st_size, status.st_mtime_ns
    of_tokenizer = tokenizer.description(), list(map(zlib.crc32, tokenizer.files().values()))
    key = digest([_VERSION, of_file, of_tokenizer, repr(how)])
    folder = cache / f"records-{key}"
    if not folder.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with (cache / f"{folder.name}.lock").open("ab") as guard:
            if lock(guard, wait=True):  # it only saves the others the work
                for abandoned in cache.glob(f"{folder.name}.*.partial"):
                    shutil.rmtree(abandoned)
            if not folder.exists():
                _build(folder, reading, chat)
    return IndexedDataset(folder / _PREFIX)


def _build(folder: Path, reading: Reading, chat: Chat) -> None:
    notes: Counter[str] = Counter()
    with tempfile.TemporaryDirectory(".partial", f"{folder.name}.", folder.parent) as scratch:
        with IndexedWriter(Path(scratch, "whole", _PREFIX), np.int32) as writer:
            for documents in _documents(reading, chat, notes):
                writer.add(np.concatenate(documents), list(map(len, documents)))
            if not writer.sequences:
                lost = "".join(f"; {count:,} {what}" for what, count in (+notes).items())
                raise UserError(
                    f"{reading.path} has no record to train on{lost}. Check the file and the flags."
                )
            writer.commit(notes=+notes)
        with contextlib.suppress(OSError):  # without locks, another rank may have been quicker
            Path(scratch, "whole").rename(folder)


def deal(shares: tuple[float, ...]) -> Iterator[int]:
    """A stage for each record in turn: every ten are cut by the shares, in a seeded order.

    It goes by a record's place in its file, so steps that drop different records stay disjoint.
    """
    bounds, order = np.cumsum(shares) / sum(shares), np.random.RandomState(0)
    while True:
        yield from bounds.searchsorted((order.permutation(10) + order.rand()) / 10).tolist()


def _documents(reading: Reading, chat: Chat, notes: Counter[str]) -> Iterator[list[Codes]]:
    path, form, stage, skips = reading
    is_ours = itertools.repeat(True) if stage is None else (n == stage[1] for n in deal(stage[0]))
    for chunk in (each for batch in read_batches([jsonl_file(path)], ()) for each in batch):
        assert isinstance(chunk.content, bytes)
        documents = []
        for number, line in enumerate(chunk.content.splitlines()):
            try:
                if (record := json_object(line)) is not None and next(is_ours):
                    documents += form.encode(lowered(record), chat, notes)
                continue
            except UnicodeDecodeError:
                reason, detail = "invalid UTF-8", "save the file as UTF-8"
            except BadRecordError as error:
                reason, detail = error.reason, error.detail
            except UserError as error:
                reason, detail = "cannot be encoded", str(error)
            if not skips:
                raise UserError(
                    f"{chunk.locate(number)}: {reason} ({detail}). Fix it, or add --skip-bad-lines."
                )
            notes[f"skipped: {reason}"] += 1
        if documents:
            yield documents
