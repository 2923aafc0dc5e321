"""What `megatron inspect` says of a dataset."""

from collections.abc import Iterator

import numpy as np

from megatron.config.errors import UserError
from megatron.config.plural import counted
from megatron.data.indexed import IndexedDataset

_CHUNK = 1 << 24


def describe_dataset(dataset: IndexedDataset) -> Iterator[tuple[str, str]]:
    lengths, made_by = dataset.lengths, dataset.metadata.get("tokenizer")
    yield "documents", f"{len(dataset.document_ends):,} in {counted(len(dataset), 'sequence')}"
    yield "tokens", f"{len(dataset.tokens):,}, as {dataset.tokens.dtype}"
    if len(lengths):
        yield "lengths", f"{lengths.min():,} to {lengths.max():,}, mean {lengths.mean():,.1f}"
    known = made_by and "{kind}, {vocab_size:,} ids, end {eod}".format(**made_by)
    yield "tokenizer", known or "not recorded"


def check_ids(dataset: IndexedDataset) -> int:
    """Check that every id is in the vocabulary, and return the largest."""
    vocab_size = dataset.metadata.get("tokenizer", {}).get("vocab_size", np.inf)
    largest = 0
    for start in range(0, len(dataset.tokens), _CHUNK):
        ids = dataset.tokens[start : start + _CHUNK]
        largest = max(largest, int(ids.max()))
        if ids.min() < 0 or largest >= vocab_size:
            place = start + int(np.argmax((ids < 0) | (ids >= vocab_size)))
            raise UserError(
                f"token {place:,} of {dataset.prefix}.bin is {dataset.tokens[place]}, which is no "
                "id of its tokenizer. Copy the file again, or preprocess again."
            )
    return largest
