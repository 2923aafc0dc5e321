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
#: From the last layer's input, the micro-batch and the seed, to the loss and the input's gradient.
LossPass = Callable[[Tensor, MicroBatch, Tensor], tuple[Tensor, Tensor]]


class LossLayer:
    def __init__(self, layer: BuiltLayer, state: ModelState, stream: ResidualStream) -> None:
        self._layer, self._state, self._stream = layer, state, stream
        self.segment = Segment([layer], ResidualStream())
        self.numbers, self.denominator = [layer.number], layer.spec.denominator
        #: A CUDA graph that stands for `forward_and_backward`.
        self.graph: LossPass | None = None

    def __call__(
        self, x: Tensor, batch: MicroBatch, seed: Tensor | None, upcoming: list[int]
    ) -> tuple[Tensor, Tensor | None]:
        """The summed loss and, given the gradient `seed` of that, the gradient of x."""
        self._state.unshard(self.numbers, upcoming)
        whole = self._stream.to_whole(x)
        if seed is None:
            return _total([self.segment(*piece) for piece in self._pieces(whole, batch)]), None
        with self._state.accumulating(self.numbers):
            loss, grad = (self.graph or self.forward_and_backward)(whole, batch, seed)
        return loss, self._stream.from_whole(grad)

    def forward_and_backward(
        self, x: Tensor, batch: MicroBatch, seed: Tensor
    ) -> tuple[Tensor, Tensor]:
        losses, grads = [], []
        for rows, part in self._pieces(x, batch):
            leaf = fresh_leaf(rows)
            loss = self.segment(leaf, part)
            grad = self.segment.backward(leaf, loss, seed.to(loss.dtype))
            assert grad is not None
            losses.append(loss.detach())
            grads.append(grad)
        return _total(losses), torch.cat(grads, dim=1).view_as(x) if len(grads) > 1 else grads[0]

    def read(self, x: Tensor, batch: MicroBatch, readout: Readout, upcoming: list[int]) -> Tensor:
        self._state.unshard(self.numbers, upcoming)
        return readout(self._layer.module, self._stream.to_whole(x), batch)

    def _pieces(self, x: Tensor, batch: MicroBatch) -> list[tuple[Tensor, MicroBatch]]:
        tokens = TOKENS_AT_ONCE.get(x.device.type, TOKENS_AT_ONCE["cuda"])
        if not self._layer.spec.tokenwise or batch.tokens.numel() <= tokens:
            return [(x, batch)]
        rows = x.reshape(1, -1, x.shape[-1]).split(tokens, dim=1)
        return list(zip(rows, batch.pieces(tokens), strict=True))


def _total(losses: list[Tensor]) -> Tensor:
    return sum(losses[1:], start=losses[0])
