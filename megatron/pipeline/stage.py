"""A run of layers on one rank, and what it remembers of the micro-batches in flight."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from megatron.config.parallel import ComputeConfig
from megatron.model.batch import MicroBatch
from megatron.optim.model_state import ModelState
from megatron.parallel.residual import ResidualStream
from megatron.pipeline.actions import Pass
from megatron.pipeline.segment import BuiltLayer, Segment
from megatron.pipeline.tape import EagerTape, Tape


class Stage:
    """A run of layers on one rank. A pass prefetches the weights of the `upcoming` layers."""

    def __init__(
        self,
        layers: Sequence[BuiltLayer],
        state: ModelState,
        residual: ResidualStream,
        compute: ComputeConfig,
        splits_backward: bool,
    ) -> None:
        """A stage that `splits_backward` leaves the matrices' gradients to `weight_gradients`."""
        self._state, self._splits_backward = state, splits_backward
        cuts = cut_segments([layer.spec.recomputable for layer in layers], compute)
        self.segments = [Segment(layers[cut], residual, recomputes) for cut, recomputes in cuts]
        #: The tapes of CUDA graphs that no micro-batch is using.
        self.graph_tapes: list[Tape] = []
        self._in_flight: dict[int, Tape] = {}

    def first_needed(self, kind: Pass) -> list[int]:
        """The layers whose weights a pass starts with."""
        if kind == "W" or not self.segments:
            return []
        return self.segments[0 if kind == "F" else -1].indexes

    def forward(self, number: int, x: Tensor, batch: MicroBatch, upcoming: list[int]) -> Tensor:
        training = torch.is_grad_enabled()
        replays = training and self.graph_tapes
        tape = self.graph_tapes.pop() if replays else EagerTape(self._splits_backward)
        tape.start_forward(x, batch)
        for segment in self._visit(self.segments, upcoming):
            tape.forward(segment)
        if training:
            self._in_flight[number] = tape
        output = tape.result()
        assert output is not None
        return output

    def backward(self, number: int, grad: Tensor, upcoming: list[int]) -> Tensor | None:
        tape = self._in_flight[number]
        tape.start_backward(grad)
        del grad  # The first segment is done with it long before the pass ends.
        for segment in self._visit(self.segments[::-1], upcoming):
            if self._splits_backward:
                tape.backward(segment)
            else:
                with self._state.accumulating(segment.indexes):
                    tape.backward(segment)
        if not self._splits_backward:
            self._finish(number)
        return tape.result()

    def weight_gradients(self, number: int) -> None:
        for segment in reversed(self.segments):
            with self._state.accumulating(segment.indexes):
                self._in_flight[number].weight_gradients(segment)
        self._finish(number)

    def _finish(self, number: int) -> None:
        if not isinstance(tape := self._in_flight.pop(number), EagerTape):
            self.graph_tapes.append(tape)

    def _visit(self, segments: list[Segment], upcoming: list[int]) -> Iterator[Segment]:
        followers = [*(segment.indexes for segment in segments), upcoming][1:]
        for segment, following in zip(segments, followers, strict=True):
            self._state.unshard(segment.indexes, following)
            yield segment


def cut_segments(
    recomputable: Sequence[bool], compute: ComputeConfig
) -> Iterator[tuple[slice, bool]]:
    """Cuts a stage's layers into segments, and says of each whether it is recomputed.

    `uniform` recomputes every block, in runs of N; `block` the stage's first N, one by one.
    """
    uniform, count = compute.recompute_method == "uniform", compute.checkpoint_num_layers
    chosen = [place for place, can in enumerate(recomputable) if can and compute.recompute_blocks]
    recomputed = set(chosen if uniform else chosen[:count])
    longest, start = count if uniform else 1, 0
    for place in range(len(recomputable)):
        goes_on = place in recomputed and place + 1 in recomputed and place + 1 - start < longest
        if not goes_on:
            yield slice(start, place + 1), place in recomputed
            start = place + 1
