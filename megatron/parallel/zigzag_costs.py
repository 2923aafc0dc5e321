"""The memory and the messages of `zigzag_attention`, for the module that declares them."""

from typing import Literal, NamedTuple

from megatron.kernels import AttentionOptions, Heads
from megatron.kernels.attention.chunks import zigzag_chunks
from megatron.parallel.group import Group

Message = tuple[Literal["F", "B"], Literal["all-gather", "reduce-scatter"], int]


class ZigzagCosts(NamedTuple):
    """One micro-batch's call on one rank of a group of two or more. Results are in bytes."""

    heads: Heads
    group: Group
    samples: int
    #: Of the whole sequence.
    length: int
    element_size: int

    def messages(self, trains: bool) -> list[Message]:
        """Each collective in order: its pass, its kind and the size of its whole tensor."""
        half = self.group.size * self._chunk_of(2 * self.heads.groups)
        forward: list[Message] = [("F", "all-gather", half)] * 2
        gathers: list[Message] = [("B", "all-gather", half)] * 2
        scatters: list[Message] = [("B", "reduce-scatter", half)] * 2
        return forward + gathers + scatters if trains else forward

    def footprint(
        self,
        options: AttentionOptions,
        kernel: Literal["tiled", "library", "softmax"],
        drops: bool,
        recomputes: bool,
    ) -> tuple[int, int, int]:
        """What it keeps, and the most that it holds in forward and in backward.

        The peaks include the input, the output and their gradients. The next layer keeps the
        output, so that is not among the kept bytes. The first rank holds the most.
        """
        (groups, sharing, channels, _), ranks = self.heads, self.group.size
        size = self.length // (2 * ranks)
        query, pair = self._chunk_of(groups * sharing), self._chunk_of(2 * groups)
        qkv, whole, copies = 2 * (query + pair), 2 * ranks * pair, self.samples > 1
        skipping = options._replace(window=None) if drops else options
        chunks = zigzag_chunks(self.group.rank, ranks, size, skipping)
        early, late = (len(chunk.keys) // size * pair for chunk in chunks)

        # A kernel's own memory, as multiples of the keys and values that its chunk sees.
        scores = sharing * size / (2 * channels) if kernel == "softmax" else 0
        with_dropped = scores * (1 + drops)
        in_float32 = 2 * with_dropped * (self.element_size == 2)
        cap_slopes = scores * 4 / self.element_size * (options.soft_cap is not None)
        kept_scores = scores * (not recomputes)
        in_forward = copies + with_dropped + in_float32
        in_backward = 1 + copies + with_dropped - kept_scores
        in_backward += max(scores + cap_slopes, in_float32 * recomputes)
        queries = query * (1 + copies + max(copies, recomputes))
        if kernel == "library":
            # It keeps the query heads' key gradients apart, and sums the queries' in float32.
            in_backward, queries = in_backward + sharing, queries + 2 * query

        kept = qkv + kept_scores * (early + late)
        forward = scores * early + max(whole / 2 + query, in_forward * late + 2 * query, 4 * query)
        # A reversed copy of the late half's sums is on its way during the early chunk's turn.
        leaving = whole / 2 + query + pair
        backward = max(in_backward * late, leaving + max(in_backward * early, qkv + pair)) + queries
        return (
            int(kept),
            int(2 * qkv + whole + forward),
            int(kept + 4 * query + 2 * whole + backward),
        )

    def _chunk_of(self, heads: int) -> int:
        tokens = self.samples * self.length // (2 * self.group.size)
        return tokens * heads * self.heads.channels * self.element_size
