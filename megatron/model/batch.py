"""What every pipeline stage knows of a micro-batch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from torch import Tensor

from megatron.kernels import Documents
from megatron.model.cache import KVCache
from megatron.model.compaction import Compaction
from megatron.parallel.context import own_positions
from megatron.parallel.group import Group


@dataclass(frozen=True)
class MicroBatch:
    """The samples that a rank runs at once. Its tensors are [sample, position], on the device.

    Under context parallelism a layer is given only this rank's positions of the first four. The
    documents' masks are always those of the whole samples. If it is `compacted`, those four are
    one sample of the distinct tokens.
    """

    tokens: Tensor
    labels: Tensor
    #: float32: 1 where a token's loss counts, else 0.
    loss_mask: Tensor
    #: For learned position embeddings; they may restart with each document.
    positions: Tensor
    #: int32: the first position that each token may attend to. None means 0 throughout.
    document_start: Tensor | None
    #: Where the first sample stands in the run's stream. The others follow it.
    first_sample: int
    #: In generation: the positions before these.
    cache: KVCache | None = None
    #: On a GPU, `document_start` in the form that FlashAttention needs. Its length varies, so a
    #: CUDA graph cannot hold it. Without it, our own kernel applies the masks.
    documents: Documents | None = None
    #: Whether its texts take LongRoPE's long factors. None leaves that to --seq-length.
    is_long: bool | None = None
    #: The micro-batch that this one is cut from, under context parallelism or by `compacted`.
    uncut: "MicroBatch | None" = None
    #: Where rows start alike or are padded. A layer sees one only if its batch is `compacted`.
    compaction: Compaction | None = None

    @cached_property
    def first_sample_on_device(self) -> Tensor:
        """`first_sample` as an int64 scalar, which a CUDA graph reads anew at each replay."""
        return self.tokens.new_full((), self.first_sample)

    def cut(self, cp_group: Group) -> Self:
        """What one of the context-parallel ranks runs of it."""
        return self if cp_group.size == 1 else self._part(lambda x: own_positions(x, cp_group))

    def compacted(self, can_compact: bool) -> Self:
        """Its distinct tokens as one sample, if it has a `compaction` and the model can use it."""
        if self.compaction is None:
            return self
        whole = replace(self, compaction=None)
        if not can_compact:
            return whole
        return replace(whole._part(self.compaction.compact), compaction=self.compaction)

    def _part(self, select: Callable[[Tensor], Tensor]) -> Self:
        fields = "tokens", "labels", "loss_mask", "positions"
        own: dict[str, Any] = {name: select(getattr(self, name)) for name in fields}
        return replace(self, uncut=self, **own)

    def chunks(self, tokens: int) -> Iterator["MicroBatch"]:
        """All samples end to end, cut into one-sample batches of at most that many tokens."""
        fields = self.tokens, self.labels, self.loss_mask, self.positions
        for ids, labels, mask, positions in zip(
            *(field.reshape(1, -1).split(tokens, dim=1) for field in fields), strict=True
        ):
            yield MicroBatch(ids, labels, mask, positions, None, self.first_sample)


def unmasked_tokens(batch: MicroBatch) -> Tensor:
    return batch.loss_mask.sum()
