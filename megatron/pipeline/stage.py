"""A run of layers on one rank, and what it remembers of the micro-batches in flight."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megatron.config.parallel import ComputeConfig
from megatron.model.batch import MicroBatch
from megatron.optim.model_state import ModelState
from megatron.parallel.residual import ResidualStream
from megatron.pipeline.actions import Pass
from megatron.pipeline.segment import BuiltLayer, Job, Segment, fresh_leaf


class _Tape(NamedTuple):
    leaf: Tensor
    #: None if backward has to compute it again.
    output: Tensor | None


class Stage:
    """`upcoming` is the layers that the rank needs after a pass, whose weights it prefetches."""

    def __init__(
        self,
        layers: Sequence[BuiltLayer],
        state: ModelState,
        stream: ResidualStream,
        compute: ComputeConfig,
    ) -> None:
        self._state = state
        self._segments = list(_segments(layers, stream, compute))
        self._tapes: dict[int, list[_Tape]] = {}
        self._postponed: dict[int, list[tuple[Segment, list[Job]]]] = {}

    def first_needed(self, kind: Pass) -> list[int]:
        """The layers whose weights a pass starts with."""
        if kind == "W" or not self._segments:
            return []
        return self._segments[0 if kind == "F" else -1].numbers

    def forward(self, number: int, x: Tensor, batch: MicroBatch, upcoming: list[int]) -> Tensor:
        training, tapes = torch.is_grad_enabled(), []
        for segment in self._visit(self._segments, upcoming):
            leaf = fresh_leaf(x)
            with torch.set_grad_enabled(training and not segment.recomputes):
                x = segment(leaf, batch)
            if training:
                tapes.append(_Tape(leaf, None if segment.recomputes else x))
        if training:
            self._tapes[number] = tapes
        return x.detach()

    def backward(
        self, number: int, grad: Tensor | None, batch: MicroBatch, upcoming: list[int], split: bool
    ) -> Tensor | None:
        """If `split`, the matrices' gradients are left for `weight_gradients`."""
        tapes = self._tapes.pop(number)
        for segment in self._visit(self._segments[::-1], upcoming):
            assert grad is not None, "only the tokens have no gradient"
            leaf, output = tapes.pop()
            if output is None:
                output = segment(leaf, batch)
            if split:
                with segment.postponing() as jobs:
                    grad = segment.backward(leaf, output, grad)
                self._postponed.setdefault(number, []).append((segment, jobs))
            else:
                with self._state.accumulating(segment.numbers):
                    grad = segment.backward(leaf, output, grad)
        return grad

    @torch.no_grad()
    def weight_gradients(self, number: int) -> None:
        for segment, jobs in self._postponed.pop(number, ()):
            with self._state.accumulating(segment.numbers):
                while jobs:
                    jobs.pop()()

    def _visit(self, segments: list[Segment], upcoming: list[int]) -> Iterator[Segment]:
        followers = [*(segment.numbers for segment in segments), upcoming][1:]
        for segment, following in zip(segments, followers, strict=True):
            self._state.focus(segment.numbers, following)
            yield segment


def _segments(
    layers: Sequence[BuiltLayer], stream: ResidualStream, compute: ComputeConfig
) -> Iterator[Segment]:
    """`uniform` recomputes every block, in runs of N; `block` the stage's first N, one by one."""
    uniform, count = compute.recompute_method == "uniform", compute.checkpoint_num_layers
    chosen = [layer for layer in layers if compute.recompute_blocks and layer.spec.recomputable]
    recomputed = {layer.number for layer in (chosen if uniform else chosen[:count])}
    longest, run = count if uniform else 1, []
    for layer in layers:
        if layer.number not in recomputed:
            yield Segment([layer], stream)
            continue
        run.append(layer)
        if len(run) == longest or layer.number + 1 not in recomputed:
            yield Segment(run, stream, recomputes=True)
            run = []
