"""Gives a pretrained model's embedding and head a row for each token that its tokenizer gains."""

import dataclasses
from collections.abc import Callable, Iterable
from functools import cached_property

import torch
from torch import Tensor

from megatron.checkpoint.slices import Read
from megatron.data.tokenizer import Tokenizer
from megatron.data.tokenizer.huggingface import HuggingFaceTokenizer
from megatron.parallel.boxes import Box, Shape
from megatron.parallel.placement import Shard
from megatron.pretrained.hf.generation_config import stop_tokens
from megatron.pretrained.reader import Pretrained

_TABLES = "embedding.words", "head.words"


class Grown(Pretrained):
    """`source` with the tokenizer `after`, which has the ids of `before` and perhaps more.

    A new end of a turn starts as the end of a document, which the model can already predict. Any
    other new token starts as the mean of the tokens that spelt it. Spare rows are used first.
    """

    def __init__(self, source: Pretrained, before: Tokenizer, after: HuggingFaceTokenizer) -> None:
        self.source, self._before, self._after = source, before, after
        self._new = range(before.vocab_size, after.vocab_size)
        self._rows = source.model.vocab_rows(after.vocab_size)
        self.name, self.notices, self.checkpoint = source.name, source.notices, source.checkpoint
        self.model_type = source.model_type
        self.model = dataclasses.replace(source.model, model_vocab_size=self._rows)
        if self._new:
            tokens = " ".join(ascii(after.token(number))[1:-1] for number in self._new)
            self.notices += (f"The tokenizer and the embedding gain these tokens: {tokens}",)

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        return {
            name: (self._rows, *shape[1:]) if name in _TABLES else shape
            for name, shape in self.source.shapes.items()
        }

    @property
    def dtype(self) -> str:
        return self.source.dtype

    def tokenizer(self) -> Tokenizer:
        return self._after

    def read(self, name: str, box: Box) -> Tensor:
        return self._grown(self.source.read, name, box)

    def fill(self, shards: Iterable[tuple[str, Shard]], progress: Callable[[], None]) -> None:
        shards = list(shards)
        self.source.fill((each for each in shards if each[1].name not in _TABLES), progress)
        super().fill((each for each in shards if each[1].name in _TABLES), progress)

    def _values(self, name: str, box: Box) -> Tensor:
        return self._grown(self.source._values, name, box)

    def _grown(self, read: Read, name: str, box: Box) -> Tensor:
        if name not in _TABLES:
            return read(name, box)
        (first, column), (rows, columns) = box
        values = torch.empty(box.shape)
        if (old := box.overlap(Box.whole(self.source.shapes[name]))).volume:
            values[old.within(box)] = read(name, old)
        for token in range(max(first, self._new.start), min(first + rows, self._new.stop)):
            boxes = [Box((each, column), (1, columns)) for each in self._initial_tokens[token]]
            # Row by row, so that the sum has the same bits in a box of any width.
            total = sum(read(name, each)[0].float() for each in boxes)
            values[token - first] = total / len(boxes)
        return values

    @cached_property
    def _initial_tokens(self) -> dict[int, list[int]]:
        """For each new token, the old ones whose rows are averaged to start it."""
        ends, eod = stop_tokens(self._after), [self._before.eod]
        return {
            new: eod if new in ends else self._before.encode_bare(self._after.token(new)) or eod
            for new in self._new
        }
