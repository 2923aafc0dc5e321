"""Megatron's sample order: shuffle the documents, cut them into samples, shuffle those."""

from dataclasses import dataclass
from typing import Any, Self, cast

import numpy as np
from numpy.typing import NDArray

from megatron import _native
from megatron.config.errors import UserError
from megatron.data.cache import IndexCache
from megatron.data.dataset import Dataset

MAX_ENTRIES = 2**32 - 1  # of documents and of samples in one index, which is uint32


def count_samples(tokens: int, seq_length: int) -> int:
    """The samples in so many tokens. Each has seq_length + 1, and neighbours share one."""
    return (tokens - 1) // seq_length


@dataclass(frozen=True)
class Epochs:
    """How many passes over the documents an index holds.

    A last pass that is only partly used is shuffled on its own, so the others are used in full.
    """

    count: int
    separate_last: bool

    @property
    def together(self) -> int:
        return self.count - self.separate_last

    @classmethod
    def covering(cls, samples: int, tokens: int, seq_length: int, nearly_whole: float) -> Self:
        """The fewest passes over `tokens` that give `samples`.

        The last is shuffled with the others if at least the fraction `nearly_whole` of it is used.
        """
        count = -(-(samples * seq_length + 1) // tokens)
        from_last = samples - count_samples((count - 1) * tokens, seq_length)
        enough = int(nearly_whole * count_samples(tokens, seq_length))
        return cls(count, count > 1 and from_last < enough)


class SampleIndex:
    """The samples of some epochs over a range of documents, in training order.

    A sample's cut is its place in the text of the shuffled documents.
    """

    def __init__(
        self,
        dataset: Dataset,
        documents: range,
        epochs: Epochs,
        *,
        seq_length: int,
        seed: int | list[int],
        cache: IndexCache,
    ) -> None:
        self._dataset, self._documents, self._epochs = dataset, documents, epochs
        self.seq_length, self._seed = seq_length, seed
        tokens = dataset.count_tokens(documents)
        self._samples = count_samples(epochs.count * tokens, seq_length)
        self._samples_together = count_samples(epochs.together * tokens, seq_length)
        self._visits = epochs.count * len(documents)
        if max(self._visits, self._samples, documents.stop) > MAX_ENTRIES:
            raise UserError(
                f"{dataset.prefix} would need {epochs.count:,} epochs with {self._visits:,} "
                f"documents and {self._samples:,} samples, and an index holds {MAX_ENTRIES:,}. "
                "Give it more data or less weight, or blend it as several prefixes."
            )
        self._entries = self._visits + 2 * (self._samples + 1) + self._samples
        bounds = documents.start, documents.stop
        self.key = dataset.fingerprint, *bounds, vars(epochs), seq_length, seed
        self._load = cache.plan("samples", self.key, 4 * self._entries, self._build)

    def __len__(self) -> int:
        return self._samples

    @property
    def document_order(self) -> NDArray[np.uint32]:
        return self._load().view(np.uint32)[: self._visits]

    @property
    def starts(self) -> NDArray[np.uint32]:
        """Each cut's first token, as (position in `document_order`, offset in that document)."""
        entries = self._load().view(np.uint32)
        return entries[self._visits : self._entries - self._samples].reshape(-1, 2)

    @property
    def shuffle(self) -> NDArray[np.uint32]:
        """Each sample's cut."""
        return self._load().view(np.uint32)[self._entries - self._samples :]

    def unread(self, position: int) -> range:
        """The samples that are still to be read at `position`, of the epochs under way."""
        end = self._samples_together if position < self._samples_together else self._samples
        return range(position, end)

    def read(self, numbers: NDArray[np.int64]) -> NDArray[np.integer]:
        """The tokens of the given samples: [len(numbers), seq_length + 1]."""
        return self.read_cuts(self.shuffle[numbers].astype(np.int64))

    def read_cuts(self, cuts: NDArray[np.int64]) -> NDArray[np.integer]:
        first_document, first_token = self.starts[cuts].astype(np.int64).T
        last_document, last_token = self.starts[cuts + 1].astype(np.int64).T

        # Each sample is a run of documents, of which it takes the first and the last in part.
        counts = last_document - first_document + 1
        documents = self.document_order[_join_ranges(first_document, counts)]
        tails = np.cumsum(counts) - 1
        heads = tails - counts + 1
        files = self._dataset.mapped()
        starts, lengths = files.spans(documents)
        lengths[tails] = last_token + 1
        lengths[heads] -= first_token
        starts[heads] += first_token
        return files.tokens[_join_ranges(starts, lengths)].reshape(-1, self.seq_length + 1)

    def _build(self) -> NDArray[np.uint32]:
        entries = np.empty(self._entries, np.uint32)
        order, starts, shuffle = np.split(entries, [self._visits, self._entries - self._samples])
        bits = random_bits(self._seed)

        first, end = self._documents.start, self._documents.stop
        order.reshape(-1, end - first)[:] = np.arange(first, end, dtype=np.uint32)
        for part in np.split(order, [self._epochs.together * (end - first)]):
            _native.shuffle(part, bits.capsule)

        lengths = self._dataset.mapped().lengths
        _native.fill_sample_starts(lengths, order, self.seq_length, starts.reshape(-1, 2))

        shuffle[:] = np.arange(self._samples, dtype=np.uint32)
        for part in np.split(shuffle, [self._samples_together]):
            _native.shuffle(part, bits.capsule)
        return entries


def random_bits(seed: int | list[int]) -> np.random.MT19937:
    """The generator behind `RandomState(seed)`, whose draws NumPy never changes."""
    bits = np.random.MT19937()
    bits.state = cast(Any, np.random.RandomState(seed).get_state(legacy=False))
    return bits


def _join_ranges(starts: NDArray[np.int64], lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    """`range(start, start + length)` for each pair, end to end."""
    joined = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
    joined += np.arange(len(joined))
    return joined
