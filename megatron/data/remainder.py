"""What is left of an index when the sequence length changes.

An index cuts a text into samples and reads them in a shuffled order, so those still unread lie
scattered over it. They are joined in the text's order, which keeps neighbours together, and that
shorter text is cut at the new length and shuffled. A further change does the same to the result.

    text        a b c d e f g h      samples of one letter, of which b, e and f have been read
    remainder   a c|d g|h            samples of two; h is too short, and is dropped
"""

import numpy as np
from numpy.typing import NDArray

from megatron import _native
from megatron.config.errors import UserError
from megatron.data.cache import IndexCache
from megatron.data.files import JSON
from megatron.data.order import MAX_ENTRIES, SampleIndex, random_bits


class Remainder:
    """The tokens that an index had yet to give at `position`, as samples of another length."""

    def __init__(
        self,
        before: "SampleIndex | Remainder",
        position: int,
        *,
        seq_length: int,
        seed: int | list[int],
        cache: IndexCache,
    ) -> None:
        self._before, self.seq_length, self._seed = before, seq_length, seed
        self._left = before.unread(position)
        self._samples = len(self._left) * before.seq_length // seq_length
        if self._samples > MAX_ENTRIES:
            raise UserError(
                f"--seq-length {seq_length} cuts the rest of a source into {self._samples:,} "
                f"samples, and an index holds {MAX_ENTRIES:,}. Use a longer one."
            )
        self.key: JSON = [before.key, position, seq_length, seed]
        size = 4 * (len(self._left) + self._samples)
        self._load = cache.plan("remainder", self.key, size, self._build)

    def __len__(self) -> int:
        return self._samples

    @property
    def shuffle(self) -> NDArray[np.uint32]:
        """Each sample's cut."""
        return self._load().view(np.uint32)[len(self._left) :]

    def unread(self, position: int) -> range:
        """The samples that are still to be read at `position`."""
        return range(position, self._samples)

    def read(self, numbers: NDArray[np.int64]) -> NDArray[np.integer]:
        """The tokens of the given samples: [len(numbers), seq_length + 1]."""
        starts = self.shuffle[numbers].astype(np.int64) * self.seq_length
        index, cuts, offsets = self._locate(starts[:, None] + np.arange(self.seq_length))
        is_new = np.diff(cuts, prepend=-1) != 0
        pieces, rows = index.read_cuts(cuts[is_new]), is_new.cumsum().reshape(cuts.shape) - 1
        # The last label is the token that really follows, even if the remainder goes on elsewhere.
        return np.hstack([pieces[rows, offsets], pieces[rows[:, -1:], offsets[:, -1:] + 1]])

    def _locate(
        self, places: NDArray[np.int64]
    ) -> tuple[SampleIndex, NDArray[np.int64], NDArray[np.int64]]:
        """The first index, and for each of these tokens its cut there and its offset in that."""
        before = self._before
        numbers, offsets = np.divmod(places, before.seq_length)
        cuts = self._load().view(np.uint32)[numbers].astype(np.int64)
        if isinstance(before, SampleIndex):
            return before, cuts, offsets
        return before._locate(cuts * before.seq_length + offsets)

    def _build(self) -> NDArray[np.uint32]:
        is_left = np.zeros(len(self._before), bool)
        is_left[self._before.shuffle[self._left.start : self._left.stop]] = True
        cuts = np.arange(len(is_left), dtype=np.uint32)[is_left]
        shuffle, bits = np.arange(self._samples, dtype=np.uint32), random_bits(self._seed)
        _native.shuffle(shuffle, bits.capsule)
        return np.concatenate([cuts, shuffle])
