"""Tokenizes raw text into one dataset for each key."""

import hashlib
from collections import Counter
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from megatron.config.errors import UserError
from megatron.config.preprocess import PreprocessConfig
from megatron.data.files import JSON, digest, with_ending
from megatron.data.indexed import IndexedDataset, IndexedWriter, token_dtype
from megatron.data.progress import byte_progress
from megatron.data.text.chunks import Chunk, read_batches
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
    batches = read_batches(files, config.inputs.json_keys)
    dtype = token_dtype(tokenizer.vocab_size)
    with ExitStack() as stack:
        writers = [
            stack.enter_context(IndexedWriter(prefix, dtype, config.overwrite))
            for prefix in prefixes
        ]
        advance = stack.enter_context(byte_progress("Tokenizing", sum(len(f.span) for f in files)))
        results = ordered_map(partial(_Encoder, config), batches, config.workers)
        for result in stack.enter_context(closing(results)):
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

    def __init__(self, config: PreprocessConfig) -> None:
        self._config = config
        self._tokenizer = load_tokenizer(config.tokenizer)
        self._tokenizer.use_one_thread()

    def __call__(self, batch: list[Chunk]) -> _Encoded:
        parser = DocumentParser(self._config.inputs)
        records = [(chunk, *record) for chunk in batch for record in parser.parse(chunk)]
        try:
            by_key = self._encode([texts for *_, texts in records])
        except UserError:
            by_key = self._encode([r[-1] for r in records if self._is_encodable(parser, *r)])
        if empty := sum(int(np.count_nonzero(lengths == 0)) for _, lengths in by_key):
            parser.skipped[EMPTY] = empty
        disk_bytes = sum(chunk.disk_bytes for chunk in batch)
        return _Encoded([self._finish(*each) for each in by_key], parser.skipped, disk_bytes)

    def _encode(self, documents: list[Texts]) -> list[Documents]:
        by_key = []
        for key in range(len(self._config.inputs.json_keys)):
            # An empty text is left out, or it would keep a start token and look like a document.
            texts = [each[key] for each in documents if each[key]]
            tokens, lengths = self._tokenizer.encode_joined(texts)
            by_key.append((tokens, np.array(lengths + [0] * (len(documents) - len(texts)), int)))
        return by_key

    def _is_encodable(
        self, parser: DocumentParser, chunk: Chunk, number: int, texts: Texts
    ) -> bool:
        try:
            self._tokenizer.encode_batch(texts)
        except UserError as error:
            parser.reject(chunk, number, BadRecordError("not encodable", str(error)))
            return False
        return True

    def _finish(self, tokens: NDArray[np.integer], lengths: NDArray[np.integer]) -> Documents:
        tokens = tokens.astype(token_dtype(self._tokenizer.vocab_size))
        lengths = lengths[lengths > 0]
        if self._config.append_eod:
            return np.insert(tokens, np.cumsum(lengths), self._tokenizer.eod), lengths + 1
        return tokens, lengths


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
