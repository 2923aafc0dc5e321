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
        cuts = cut_segments([layer.spec.recomputable for layer in layers], compute)
        self._segments = [Segment(layers[cut], stream, recomputes) for cut, recomputes in cuts]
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
