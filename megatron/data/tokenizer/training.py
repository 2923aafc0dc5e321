"""Trains a BPE tokenizer, as a SentencePiece model or as GPT-2's pair of files."""

import heapq
import io
import json
import os
import random
import re
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

from megatron.config.errors import UserError
from megatron.config.preprocess import TrainTokenizerConfig
from megatron.data.files import with_ending
from megatron.data.outputs import publish_files
from megatron.data.progress import byte_progress
from megatron.data.text.chunks import read_batches
from megatron.data.text.documents import DocumentParser, no_text_error
from megatron.data.text.inputs import InputFile, find_inputs
from megatron.data.tokenizer.gpt2 import END_OF_TEXT

_PASSAGE = 1024  # characters; the trainer's time grows faster than a passage's length
_LONGEST_WORD = 64
# GPT-2's rule for words, in the character classes that `re` has.
_WORD = re.compile(r"'(?:[stmd]|re|ve|ll)| ?[^\W\d_]+| ?\d+| ?(?:[^\s\w]|_)+|\s+(?!\S)|\s+")


def train_tokenizer(config: TrainTokenizerConfig) -> tuple[list[Path], Counter[str]]:
    """Train and write a tokenizer. Returns its files, and the counts of skipped records."""
    files = find_inputs(config.inputs)
    parser = DocumentParser(config.inputs)
    train, endings = {
        "sentencepiece": (_train_sentencepiece, [".model"]),
        "gpt2": (_train_gpt2, ["-vocab.json", "-merges.txt"]),
    }[config.output_format]
    paths = [with_ending(Path(config.output_prefix), ending) for ending in endings]
    with publish_files(paths, overwrite=config.overwrite) as drafts:
        passages = _read_passages(files, config.inputs.json_keys, parser)
        sample = sample_passages(passages, config.sample_size, config.seed)
        if not any(map(str.strip, sample)):
            raise no_text_error(parser.skipped)
        contents = train(sample, config.vocab_size)
        for ending, draft in zip(endings, drafts, strict=True):
            draft.write_bytes(contents[ending])
    return paths, parser.skipped


def sample_passages(passages: Iterable[str], budget: int, seed: int) -> list[str]:
    """A uniform sample of at most `budget` characters, which is all that is ever held."""
    draw = random.Random(seed).random
    kept: list[tuple[float, str]] = []
    size = 0
    for passage in passages:
        heapq.heappush(kept, (draw(), passage))
        size += len(passage)
        while size > budget:
            size -= len(heapq.heappop(kept)[1])
    return [passage for _, passage in kept]


def _read_passages(
    files: list[InputFile], keys: tuple[str, ...], parser: DocumentParser
) -> Iterator[str]:
    with byte_progress("Sampling", sum(file.size for file in files)) as advance:
        for batch in read_batches(files, keys):
            for chunk in batch:
                for _, texts in parser.parse(chunk):
                    for text in texts:
                        yield from (
                            text[at : at + _PASSAGE] for at in range(0, len(text), _PASSAGE)
                        )
                advance(chunk.disk_bytes)


def _train_sentencepiece(sample: list[str], vocab_size: int) -> dict[str, bytes]:
    model = _run_trainer(
        sentence_iterator=iter(sample),
        vocab_size=vocab_size,
        byte_fallback=True,
        split_digits=True,
        allow_whitespace_only_pieces=True,
    )
    _require_size(SentencePieceProcessor(model_proto=model).vocab_size(), vocab_size)
    return {".model": model}


def _train_gpt2(sample: list[str], vocab_size: int) -> dict[str, bytes]:
    """GPT-2's two files. SentencePiece trains them, since `tokenizers` 1.0 has no trainers."""
    alphabet = _byte_alphabet()
    words = Counter(word[:_LONGEST_WORD] for passage in sample for word in _WORD.findall(passage))
    spelt = {w.encode().decode("latin-1").translate(alphabet): count for w, count in words.items()}
    merge_count = vocab_size - len(alphabet) - 1
    with tempfile.TemporaryDirectory() as folder:
        table = Path(folder, "words.tsv")
        table.write_text("".join(f"{w}\t{count}\n" for w, count in spelt.items()), encoding="utf-8")
        model = _run_trainer(
            input=str(table),
            input_format="tsv",
            vocab_size=vocab_size + len(alphabet),  # ample; merges come in order of rank
            character_coverage=1.0,
            max_sentencepiece_length=_LONGEST_WORD,
            split_by_unicode_script=False,
            split_by_number=False,
        )
    trained = SentencePieceProcessor(model_proto=model)
    pieces = trained.id_to_piece(list(range(trained.eos_id() + 1, trained.vocab_size())))
    merges = _recover_merges(pieces)[:merge_count]
    tokens = [*alphabet.values(), *map("".join, merges), END_OF_TEXT]
    _require_size(len(tokens), vocab_size)
    vocabulary = {token: number for number, token in enumerate(tokens)}
    return {
        "-vocab.json": json.dumps(vocabulary, ensure_ascii=False).encode(),
        "-merges.txt": "\n".join(["#version: 0.2", *map(" ".join, merges), ""]).encode(),
    }


def _byte_alphabet() -> dict[int, str]:
    """GPT-2's visible character for each byte, in the order of its ids."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and chr(byte) != " "]
    hidden = [byte for byte in range(256) if byte not in visible]
    return {b: chr(b) for b in visible} | {b: chr(256 + rank) for rank, b in enumerate(hidden)}


def _recover_merges(pieces: list[str]) -> list[tuple[str, str]]:
    """The BPE merges, in order. Each joins the two parts that earlier merges leave of a piece."""
    ranks: dict[tuple[str, str], int] = {}
    for piece in pieces:
        parts = list(piece)
        while known := [(ranks[p], at) for at, p in enumerate(pairwise(parts)) if p in ranks]:
            _, at = min(known)
            parts[at : at + 2] = [parts[at] + parts[at + 1]]
        if len(parts) == 2:
            ranks[parts[0], parts[1]] = len(ranks)
    return list(ranks)


def _run_trainer(**options: Any) -> bytes:
    model = io.BytesIO()
    try:
        SentencePieceTrainer.train(
            model_writer=model,
            model_type="bpe",
            hard_vocab_limit=False,
            # These three keep the text exactly as it is.
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            add_dummy_prefix=False,
            num_threads=min(os.cpu_count() or 1, 16),
            minloglevel=2,
            **options,
        )
    except (RuntimeError, ValueError) as error:
        if "required_chars" in str(error):
            raise UserError(
                "--vocab-size leaves no room for the input's common characters. Raise it, or use "
                "--output-format gpt2."
            ) from None
        raise UserError(f"SentencePiece cannot train on this input ({error}). Check it.") from None
    return model.getvalue()


def _require_size(reached: int, wanted: int) -> None:
    if reached < wanted:
        raise UserError(
            f"the input has enough text for {reached:,} tokens, not for --vocab-size {wanted}. "
            "Lower it, or give more text."
        )
