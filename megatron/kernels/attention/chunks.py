"""A chunk of a sequence's queries and the keys that it sees, as a call of an attention kernel."""

from typing import NamedTuple

from torch import Tensor

from megatron.kernels.specs import AttentionOptions, Documents


class Chunk(NamedTuple):
    """One of the equal parts of a sequence."""

    number: int
    size: int
    #: The number of the first chunk whose keys it needs. It needs all from there to itself.
    first_seen: int

    @classmethod
    def of(cls, number: int, size: int, options: AttentionOptions) -> "Chunk":
        # Dropout numbers the keys from 0, so with it the kernels skip what a window hides.
        if options.window is None or options.dropout is not None:
            return cls(number, size, 0)
        return cls(number, size, max(0, number * size - options.window + 1) // size)

    @property
    def queries(self) -> range:
        return range(self.number * self.size, (self.number + 1) * self.size)

    @property
    def keys(self) -> range:
        return range(self.first_seen * self.size, (self.number + 1) * self.size)

    def narrow(self, options: AttentionOptions) -> AttentionOptions:
        """The whole sequence's options, for a kernel that gets only these queries and keys."""
        if (starts := options.document_start) is None:
            return options
        keys, length, documents = self.keys, starts.shape[1], options.documents
        starts = (starts[:, keys.start : keys.stop] - keys.start).clamp_(min=0)
        if documents is not None:
            of_keys, of_queries = (_within(documents, x, length) for x in (keys, self.queries))
            documents = Documents(of_keys, min(documents.max_seqlen, len(keys)), of_queries)
        return options._replace(document_start=starts, documents=documents)


def zigzag_chunks(rank: int, ranks: int, size: int, options: AttentionOptions) -> list[Chunk]:
    """A rank's early and late chunk. Every rank's two see equally many keys."""
    return [Chunk.of(number, size, options) for number in (rank, 2 * ranks - 1 - rank)]


def _within(documents: Documents, positions: range, length: int) -> Tensor:
    """The bounds, if each sample is cut down to these positions.

    A document outside them stays, with no tokens. Only the device knows which those are.
    """
    sample, position = documents.cu_seqlens // length, documents.cu_seqlens % length
    inside = position.sub_(positions.start).clamp_(0, len(positions))
    return inside.add_(sample, alpha=len(positions))
