"""The last layer, whose backward follows its forward at once, a few tokens at a time.

A micro-batch's logits can outweigh all its other activations. This way they never exist whole,
and no schedule holds on to them.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from megatron.model.batch import MicroBatch
from megatron.optim.model_state import ModelState
from megatron.parallel.residual import ResidualStream
from megatron.pipeline.segment import BuiltLayer, Segment, fresh_leaf

#: Enough rows for the head's matrix products to run at full speed.
TOKENS_AT_ONCE = {"cpu": 512, "cuda": 8192}

#: Is given the last layer and its input, and gives something else than the loss.
Readout = Callable[[nn.Module, Tensor, MicroBatch], Tensor]
#: From the last layer's input, the micro-batch and the loss's gradient, to the loss and the
#: input's gradient.
LossPass = Callable[[Tensor, MicroBatch, Tensor], tuple[Tensor, Tensor]]


class LossLayer:
    """The last layer on this rank, which turns the pipeline round from forward to backward."""

    def __init__(self, layer: BuiltLayer, state: ModelState, residual: ResidualStream) -> None:
        self._layer, self._state, self._residual = layer, state, residual
        self.segment = Segment([layer], ResidualStream())
        self.indexes, self.denominator = [layer.index], layer.spec.denominator
        #: A CUDA graph that stands for `forward_and_backward`.
        self.graph: LossPass | None = None

    def __call__(
        self, x: Tensor, batch: MicroBatch, grad_scale: Tensor | None, upcoming: list[int]
    ) -> tuple[Tensor, Tensor | None]:
        """The summed loss and, given its gradient `grad_scale`, the gradient of x."""
        self._state.unshard(self.indexes, upcoming)
        whole = self._whole(x, batch)
        if grad_scale is None:
            return _total([self.segment(*chunk) for chunk in self._chunks(*whole)]), None
        with self._state.accumulating(self.indexes):
            loss, grad = (self.graph or self.forward_and_backward)(*whole, grad_scale)
        if batch.compaction:
            return loss, batch.compaction.sum_copies(grad)
        return loss, self._residual.from_whole(grad)

    def forward_and_backward(
        self, x: Tensor, batch: MicroBatch, grad_scale: Tensor
    ) -> tuple[Tensor, Tensor]:
        losses, grads = [], []
        for rows, part in self._chunks(x, batch):
            leaf = fresh_leaf(rows)
            loss = self.segment(leaf, part)
            grad = self.segment.backward(leaf, loss, grad_scale.to(loss.dtype))
            assert grad is not None
            losses.append(loss.detach())
            grads.append(grad)
        return _total(losses), torch.cat(grads, dim=1).view_as(x) if len(grads) > 1 else grads[0]

    def read(self, x: Tensor, batch: MicroBatch, readout: Readout, upcoming: list[int]) -> Tensor:
        self._state.unshard(self.indexes, upcoming)
        return readout(self._layer.module, *self._whole(x, batch))

    def _whole(self, x: Tensor, batch: MicroBatch) -> tuple[Tensor, MicroBatch]:
        """The last layer's input and its micro-batch, without SP's split or a compaction."""
        if batch.compaction and batch.uncut:
            return batch.compaction.expand(x), batch.uncut
        return self._residual.to_whole(x), batch

    def _chunks(self, x: Tensor, batch: MicroBatch) -> list[tuple[Tensor, MicroBatch]]:
        tokens = TOKENS_AT_ONCE.get(x.device.type, TOKENS_AT_ONCE["cuda"])
        if not self._layer.spec.tokenwise or batch.tokens.numel() <= tokens:
            return [(x, batch)]
        rows = x.reshape(1, -1, x.shape[-1]).split(tokens, dim=1)
        return list(zip(rows, batch.chunks(tokens), strict=True))


def _total(losses: list[Tensor]) -> Tensor:
    return sum(losses[1:], start=losses[0])
