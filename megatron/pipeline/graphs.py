"""A stage's passes and the loss as CUDA graphs.

Each pass through each segment is a graph of its own, so the data-parallel messages still start and
end between layers, as they do without graphs. Those of TP cut a graph into pieces. The graphs of a
tape share a pool of memory, which is safe since they always replay in the order of their capture.
A stage has a tape for each micro-batch that it can have in flight.

A replay sees only what is copied into the tensors of its capture: the input, the micro-batch with
its first sample's number, and the gradient. The optimizer stays outside.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from megatron.kernels.graphs import Graph, GraphCapturer
from megatron.model.batch import MicroBatch
from megatron.pipeline.loss import LossPass
from megatron.pipeline.segment import Segment
from megatron.pipeline.tape import EagerTape


class GraphTape:
    """Replays what an `EagerTape` did with tensors like these."""

    def __init__(
        self,
        capturer: GraphCapturer,
        segments: list[Segment],
        splits_backward: bool,
        x: Tensor,
        grad: Tensor,
        batch: MicroBatch,
    ) -> None:
        self._batch, self._grad = _StaticBatch(batch), torch.zeros_like(grad)
        self._x = self._batch.held.tokens if x is batch.tokens else torch.zeros_like(x)
        tape, last = EagerTape(splits_backward), None

        def capture(step: Callable[[Segment], None], order: list[Segment]) -> dict[Segment, Graph]:
            nonlocal last
            graphs = {}
            for segment in order:
                last = graphs[segment] = capturer.capture(partial(step, segment), last)[0]
            return graphs

        tape.start_forward(self._x, self._batch.held)
        self._forwards, self._output = capture(tape.forward, segments), tape.result()
        tape.start_backward(self._grad)
        self._backwards, self._grad_x = capture(tape.backward, segments[::-1]), tape.result()
        self._of_weights = capture(tape.weight_gradients, segments[::-1] * splits_backward)
        self._goes_forward = True

    def start_forward(self, x: Tensor, batch: MicroBatch) -> None:
        self._batch.load(batch)
        if x is not batch.tokens:
            self._x.copy_(x)
        self._goes_forward = True

    def forward(self, segment: Segment) -> None:
        self._forwards[segment].replay()

    def start_backward(self, grad: Tensor) -> None:
        self._grad.copy_(grad)
        self._goes_forward = False

    def backward(self, segment: Segment) -> None:
        self._backwards[segment].replay()

    def weight_gradients(self, segment: Segment) -> None:
        self._of_weights[segment].replay()

    def result(self) -> Tensor | None:
        # The output has arrived before its gradient can come back. But the input's gradient may
        # still be on its way when the next micro-batch takes this tape.
        if self._goes_forward:
            return self._output
        return None if self._grad_x is None else self._grad_x.clone()


class GraphLoss:
    """Replays the forward and backward of the last layer. One serves all micro-batches."""

    def __init__(
        self,
        capturer: GraphCapturer,
        run: LossPass,
        x: Tensor,
        batch: MicroBatch,
        grad_scale: Tensor,
    ) -> None:
        self._x = x.clone()
        self._batch = _StaticBatch(batch)
        self._grad_scale = torch.zeros_like(grad_scale)
        work = partial(run, self._x, self._batch.held, self._grad_scale)
        self._graph, (self._loss, self._grad) = capturer.capture(work)

    def __call__(self, x: Tensor, batch: MicroBatch, grad_scale: Tensor) -> tuple[Tensor, Tensor]:
        self._x.copy_(x)
        self._batch.load(batch)
        self._grad_scale.copy_(grad_scale)
        self._graph.replay()
        return self._loss.clone(), self._grad.clone()


class _StaticBatch:
    """A micro-batch whose tensors stay where they are."""

    def __init__(self, like: MicroBatch) -> None:
        self._names = [
            field.name
            for field in dataclasses.fields(like)
            if isinstance(getattr(like, field.name), Tensor)
        ]
        tensors: dict[str, Any] = {
            name: torch.zeros_like(getattr(like, name)) for name in self._names
        }
        # No sample has this number, so a layer that bakes it in fails the first replay's check.
        self.held = dataclasses.replace(like, first_sample=-1, **tensors)
        self._first_sample = self.held.first_sample_on_device

    def load(self, batch: MicroBatch) -> None:
        for name in self._names:
            getattr(self.held, name).copy_(getattr(batch, name))
        self._first_sample.fill_(batch.first_sample)
