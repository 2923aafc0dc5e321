"""One range of one dataset, as a numbered supply of samples."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from megatron.config.errors import UserError
from megatron.data.cache import IndexCache
from megatron.data.dataset import Dataset
from megatron.data.order import Epochs, SampleIndex, count_samples
from megatron.data.ordering import Ordering
from megatron.data.remainder import Remainder


@dataclass(frozen=True)
class Sampling:
    """What all the sources of a run share."""

    seq_length: int
    seed: int
    ordering: Ordering
    vocab_size: int
    cache: IndexCache


class Source:
    """A range of a dataset's documents, as samples. It grows by adding an index, so none moves."""

    def __init__(
        self,
        dataset: Dataset,
        documents: range,
        sampling: Sampling,
        plan: Sequence[Epochs] = (),
        earlier: "tuple[Source, int] | None" = None,
    ) -> None:
        """`earlier` is the same range at another length, and the position at which it stopped."""
        self.dataset, self.documents, self._sampling = dataset, documents, sampling
        self.tokens = dataset.count_tokens(documents)
        #: The samples in one epoch. Less than a sample counts as one.
        self.size = max(count_samples(self.tokens, sampling.seq_length), 1)
        self.plan: list[Epochs] = []
        self.indexes: list[SampleIndex | Remainder] = []
        self._earlier_tokens = self._earlier_indexes = 0
        least, greatest = dataset.id_bounds
        if least < 0 or greatest >= sampling.vocab_size:
            self._check_ids(dataset.mapped().probe)
        if earlier:
            self._continue(*earlier)
        for epochs in plan:
            self._add_index(epochs)

    def __len__(self) -> int:
        return sum(map(len, self.indexes))

    def epochs_at(self, position: int) -> float:
        return self._tokens_at(position) / self.tokens

    def grow_to(self, samples: int) -> None:
        if (missing := samples - len(self)) > 0:
            seq_length, ordering = self._sampling.seq_length, self._sampling.ordering
            self._add_index(
                Epochs.covering(missing, self.tokens, seq_length, ordering.nearly_whole_epoch)
            )

    def read(self, numbers: NDArray[np.int64]) -> NDArray[np.int64]:
        samples = np.empty((len(numbers), self._sampling.seq_length + 1), np.int64)
        first = 0
        for index in self.indexes:
            inside = (first <= numbers) & (numbers < first + len(index))
            samples[inside] = index.read(numbers[inside] - first)
            first += len(index)
        assert (numbers < first).all(), "a stream grows its sources to cover its length"
        self._check_ids(samples)
        return samples

    def _tokens_at(self, position: int) -> int:
        return self._earlier_tokens + position * self._sampling.seq_length

    def _continue(self, earlier: "Source", position: int) -> None:
        """Start with the rest of the epochs under way. Those not yet begun are indexed anew."""
        self._earlier_tokens = earlier._tokens_at(position)
        self._earlier_indexes = earlier._earlier_indexes + len(earlier.indexes)
        length, cache = self._sampling.seq_length, self._sampling.cache
        for index in earlier.indexes:
            if 0 <= position < len(index):
                rest = Remainder(index, position, seq_length=length, seed=self._seed(), cache=cache)
                self.indexes.append(rest)
            position -= len(index)

    def _seed(self) -> int | list[int]:
        """The next index's. The first is Megatron's, and later ones must not repeat its order."""
        number = self._earlier_indexes + len(self.indexes)
        return [self._sampling.seed, number] if number else self._sampling.seed

    def _add_index(self, epochs: Epochs) -> None:
        sampling = self._sampling
        self.plan.append(epochs)
        self.indexes.append(
            SampleIndex(
                self.dataset,
                self.documents,
                epochs,
                seq_length=sampling.seq_length,
                seed=self._seed(),
                cache=sampling.cache,
            )
        )

    def _check_ids(self, tokens: NDArray[np.int64]) -> None:
        vocab_size = self._sampling.vocab_size
        strays = tokens[(tokens < 0) | (tokens >= vocab_size)]
        if strays.size:
            raise UserError(
                f"{self.dataset.prefix}.bin holds token id {strays[0]}, but the tokenizer's ids "
                f"are 0 to {vocab_size - 1}. Use the tokenizer that made the data, or preprocess "
                "it again with this one."
            )
