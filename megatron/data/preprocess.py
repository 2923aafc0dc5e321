"""Tokenizes raw text into one dataset for each key."""

import hashlib
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain, repeat
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from megatron.config.errors import UserError
from megatron.config.preprocess import PreprocessConfig
from megatron.data.files import JSON, digest, with_ending
from megatron.data.indexed import IndexedDataset, IndexedWriter, token_dtype
from megatron.data.progress import byte_progress
from megatron.data.text.chunks import Chunk, Extent, plan_batches, read_planned
from megatron.data.text.documents import BadRecordError, DocumentParser, Texts, no_text_error
from megatron.data.text.inputs import InputFile, find_inputs, take_shard
from megatron.data.tokenizer import Tokenizer, load_tokenizer
from megatron.data.workers import ordered_map

EMPTY = "without tokens"
Documents = tuple[NDArray[np.integer], NDArray[np.integer]]  # ids back to back, and lengths


@dataclass(frozen=True)
class Outcome:
    """What `preprocess` wrote, and the counts of what it skipped."""

    prefixes: list[Path]
    skipped: Counter[str]
    already_done: bool = False


def preprocess(config: PreprocessConfig) -> Outcome:
    tokenizer = load_tokenizer(config.tokenizer)
    files = find_inputs(config.inputs)
    prefixes = _output_prefixes(config)
    metadata: dict[str, JSON] = {"tokenizer": tokenizer.description()}
    if shard := config.part:
        metadata["shard"] = {**shard._asdict(), "job": _identify_job(config, files, tokenizer)}
        if all(_is_finished(prefix, metadata["shard"]) for prefix in prefixes):
            return Outcome(prefixes, Counter(), already_done=True)
        files = list(take_shard(files, shard))

    skipped: Counter[str] = Counter()
    batches = plan_batches(files, config.inputs.json_keys)
    dtype = token_dtype(tokenizer.vocab_size)
    with ExitStack() as stack:
        results = stack.enter_context(
            ordered_map(_Encoder(config, tokenizer), batches, config.workers)
        )
        writers = [
            stack.enter_context(IndexedWriter(prefix, dtype, config.overwrite))
            for prefix in prefixes
        ]
        advance = stack.enter_context(byte_progress("Tokenizing", sum(len(f.span) for f in files)))
        for result in results:
            for writer, documents in zip(writers, result.by_key, strict=True):
                writer.add(*documents)
            skipped += result.skipped
            advance(result.disk_bytes)

        # A shard can be empty by chance, if it falls inside one compressed file or long line.
        empty_by_chance = shard and set(skipped) <= {EMPTY}
        if not empty_by_chance and not all(writer.tokens for writer in writers):
            raise no_text_error(skipped)
        # Those that may be refused go first, so that no new key appears beside an old one.
        for writer in sorted(writers, key=lambda w: not with_ending(w.prefix, ".idx").exists()):
            writer.commit(**metadata)
    return Outcome(prefixes, skipped)


@dataclass(frozen=True)
class _Encoded:
    by_key: list[Documents]
    skipped: Counter[str]
    disk_bytes: int


class _Encoder:
    """A worker's job: from a batch of raw chunks to arrays that are ready to write."""

    def __init__(self, config: PreprocessConfig, tokenizer: Tokenizer) -> None:
        self._config, self._tokenizer = config, tokenizer
        tokenizer.use_one_thread()

    def __call__(self, planned: list[Chunk | Extent]) -> _Encoded:
        parser, batch = DocumentParser(self._config.inputs), list(read_planned(planned))
        records = [(chunk, *record) for chunk in batch for record in parser.parse(chunk)]
        try:
            by_key = self._encode(documents := [texts for _, _, texts in records])
        except UserError:
            documents = [record[-1] for record in records if self._is_encodable(parser, *record)]
            by_key = self._encode(documents)
        if empty := sum(len(documents) - len(lengths) for _, lengths in by_key):
            parser.skipped[EMPTY] = empty
        return _Encoded(by_key, parser.skipped, sum(chunk.disk_bytes for chunk in batch))

    def _encode(self, documents: list[Texts]) -> list[Documents]:
        # An empty text is left out, or it would keep a start token and look like a document.
        keys = range(len(self._config.inputs.json_keys))
        by_key = ([texts[key] for texts in documents if texts[key]] for key in keys)
        return [self._join(self._tokenizer.encode_arrays(texts)) for texts in by_key]

    def _is_encodable(
        self, parser: DocumentParser, chunk: Chunk, number: int, texts: Texts
    ) -> bool:
        try:
            self._tokenizer.encode_batch(texts)
        except UserError as error:
            parser.reject(chunk, number, BadRecordError("not encodable", str(error)))
            return False
        return True

    def _join(self, rows: list[NDArray[np.integer]]) -> Documents:
        """The rows that have tokens, each with its end, in one pass over the ids."""
        rows = list(filter(len, rows))
        dtype = token_dtype(self._tokenizer.vocab_size)
        end = np.array([self._tokenizer.eod] * self._config.append_eod, dtype)
        parts = [end[:0], *chain.from_iterable(zip(rows, repeat(end)))]
        lengths = np.fromiter(map(len, rows), np.int64, len(rows)) + len(end)
        return np.concatenate(parts, dtype=dtype, casting="unsafe"), lengths


def _output_prefixes(config: PreprocessConfig) -> list[Path]:
    part = f"-{config.part.number:05}-of-{config.part.total:05}" if config.part else ""
    return [Path(f"{config.output_prefix}{part}_{key}_document") for key in config.inputs.json_keys]


def _identify_job(config: PreprocessConfig, files: list[InputFile], tokenizer: Tokenizer) -> str:
    """A hash that all the shards of one array share, until its input or settings change."""
    inputs = [
        (file.path.name, file.format, file.by_line, file.size, file.path.stat().st_mtime_ns)
        for file in files
    ]
    rules = [hashlib.sha256(content).hexdigest() for content in tokenizer.files().values()]
    return digest([inputs, tokenizer.description(), rules, config.append_eod])


def _is_finished(prefix: Path, shard: dict[str, JSON]) -> bool:
    try:
        return IndexedDataset(prefix).metadata.get("shard") == shard
    except UserError:
        return False
