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


class LossLayer:
    def __init__(self, layer: BuiltLayer, state: ModelState, stream: ResidualStream) -> None:
        self._layer, self._state, self._stream = layer, state, stream
        self._segment = Segment([layer], ResidualStream())
        self.numbers, self.denominator = [layer.number], layer.spec.denominator

    def __call__(
        self, x: Tensor, batch: MicroBatch, seed: Tensor | None, upcoming: list[int]
    ) -> tuple[Tensor, Tensor | None]:
        """The summed loss and, given the gradient `seed` of that, the gradient of x."""
        self._state.focus(self.numbers, upcoming)
        whole = self._stream.to_whole(x)
        pieces = self._pieces(whole, batch)
        if seed is None:
            return torch.stack([self._segment(*piece) for piece in pieces]).sum(), None
        losses, grads = [], []
        with self._state.accumulating(self.numbers):
            for rows, part in pieces:
                leaf = fresh_leaf(rows)
                loss = self._segment(leaf, part)
                grad = self._segment.backward(leaf, loss, seed.to(loss.dtype))
                assert grad is not None
                losses.append(loss.detach())
                grads.append(grad)
        grad_whole = torch.cat(grads, dim=1) if len(grads) > 1 else grads[0]
        return torch.stack(losses).sum(), self._stream.from_whole(grad_whole.view_as(whole))

    def read(self, x: Tensor, batch: MicroBatch, readout: Readout, upcoming: list[int]) -> Tensor:
        self._state.focus(self.numbers, upcoming)
        return readout(self._layer.module, self._stream.to_whole(x), batch)

    def _pieces(self, x: Tensor, batch: MicroBatch) -> list[tuple[Tensor, MicroBatch]]:
        tokens = TOKENS_AT_ONCE.get(x.device.type, TOKENS_AT_ONCE["cuda"])
        if not self._layer.spec.tokenwise or batch.tokens.numel() <= tokens:
            return [(x, batch)]
        rows = x.reshape(1, -1, x.shape[-1]).split(tokens, dim=1)
        return list(zip(rows, batch.pieces(tokens), strict=True))
