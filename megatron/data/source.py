"""One range of one dataset, as a numbered supply of samples."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from megatron.config.errors import UserError
from megatron.data.cache import IndexCache
from megatron.data.indexed import IndexedDataset
from megatron.data.order import Epochs, SampleIndex, count_samples
from megatron.data.ordering import Ordering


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
        dataset: IndexedDataset,
        documents: range,
        sampling: Sampling,
        plan: Sequence[Epochs] = (),
    ) -> None:
        self.dataset, self.documents, self._sampling = dataset, documents, sampling
        self.tokens = dataset.count_tokens(documents)
        #: The samples in one epoch. Less than a sample counts as one.
        self.size = max(count_samples(self.tokens, sampling.seq_length), 1)
        self.plan: list[Epochs] = []
        self.indexes: list[SampleIndex] = []
        self._check_ids(dataset.probe)
        for epochs in plan:
            self._add_index(epochs)

    def __len__(self) -> int:
        return sum(map(len, self.indexes))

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

    def _add_index(self, epochs: Epochs) -> None:
        sampling = self._sampling
        # The first index is Megatron's. Later ones must not repeat its order.
        seed = [sampling.seed, len(self.indexes)] if self.indexes else sampling.seed
        self.plan.append(epochs)
        self.indexes.append(
            SampleIndex(
                self.dataset,
                self.documents,
                epochs,
                seq_length=sampling.seq_length,
                seed=seed,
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
