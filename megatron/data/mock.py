"""Synthetic samples, for trying a model or a cluster without data."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

_MEAN_RUN = 8
_DOCUMENTS_PER_SAMPLE = 2


@dataclass(frozen=True)
class MockStream:
    """Synthetic samples: runs of consecutive ids that mostly start low, which a model can learn."""

    seed: int
    split: int
    length: int
    seq_length: int
    vocab_size: int
    eod: int

    def __len__(self) -> int:
        return self.length

    def read(self, items: NDArray[np.int64]) -> NDArray[np.int64]:
        samples = [self._sample(int(item)) for item in items]
        return np.array(samples, np.int64).reshape(-1, self.seq_length + 1)

    def _sample(self, item: int) -> NDArray[np.int64]:
        positions = np.arange(self.seq_length + 1)
        # NumPy keeps a generator's raw bits the same across versions, but not its distributions.
        bits = np.random.PCG64([self.seed, self.split, item]).random_raw((3, len(positions)))
        jump, level, end = (bits >> 11) / 2.0**53

        run_start = np.maximum.accumulate(np.where(jump < 1 / _MEAN_RUN, positions, 0))
        words = self.vocab_size - 1
        first_ids = (level * level * level * level * words).astype(np.int64)
        tokens = (first_ids[run_start] + positions - run_start) % words
        tokens += tokens >= self.eod
        tokens[end < _DOCUMENTS_PER_SAMPLE / max(self.seq_length, _MEAN_RUN)] = self.eod
        return tokens
