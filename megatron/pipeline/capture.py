"""Captures a rank's CUDA graphs before its first step, and tries each against the eager pass.

No message is sent meanwhile, so a rank that fails leaves no other waiting. TP's are echoed, and
a stage that does not start with the tokens is given random values.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from megatron.kernels.graphs import GraphCapturer, differs
from megatron.model.batch import MicroBatch
from megatron.parallel.detours import BetweenGraphs, Echo
from megatron.parallel.group import Group
from megatron.pipeline.executor import Executor
from megatron.pipeline.graphs import GraphLoss, GraphTape
from megatron.pipeline.segment import Segment
from megatron.pipeline.tape import EagerTape, Tape

T = TypeVar("T")

#: The size of a trial gradient is far from both ends of fp16's range.
_GRADIENT_SIZE = 2.0**-8
#: In bf16, atomic sums move a gradient's norm by a hundredth over twenty blocks, and a stale
#: input by about all of it.
_TOLERANCE = 0.1


class ReplayDiffers(RuntimeError):
    """A graph did not give what the eager pass gave."""


def capture_graphs(executor: Executor, batch: MicroBatch, micro_batches: int) -> None:
    """Give the executor's stages and loss their graphs. It overwrites the weights' gradients."""
    device, schedule, group = batch.tokens.device, executor.schedule, executor.residual.group
    capturer, generator = GraphCapturer(device), torch.Generator(device).manual_seed(0)
    hidden = executor.buffer(batch).normal_(generator=generator)
    grad = executor.buffer(batch).normal_(std=_GRADIENT_SIZE, generator=generator)
    in_flight = schedule.most_in_flight(executor.pp_group.rank, micro_batches)
    splits = schedule.splits_backward

    with group.diverted(Echo(group)):
        for number, stage in executor.stages.items():
            if segments := stage.segments:
                trial = segments, splits, hidden if number else batch.tokens, grad, batch
                stage.graph_tapes = _checked_copies(
                    capturer,
                    group,
                    segments,
                    partial(_round_trip, *trial),
                    eager=EagerTape(splits),
                    capture=partial(GraphTape, capturer, *trial),
                    count=in_flight[number],
                )
                executor.pp_group.heartbeat.beat()
        if loss := executor.loss:
            grad_scale = hidden.new_full((), _GRADIENT_SIZE, dtype=torch.float32)
            inputs = executor.residual.to_whole(hidden), batch, grad_scale
            (loss.graph,) = _checked_copies(
                capturer,
                group,
                [loss.segment],
                lambda run: run(*inputs),
                eager=loss.forward_and_backward,
                capture=partial(GraphLoss, capturer, loss.forward_and_backward, *inputs),
                count=1,
            )


def drop_graphs(executor: Executor) -> None:
    for stage in executor.stages.values():
        stage.graph_tapes = []
    if executor.loss:
        executor.loss.graph = None


def _checked_copies(
    capturer: GraphCapturer,
    group: Group,
    segments: list[Segment],
    run: Callable[[T], Sequence[Tensor]],
    eager: T,
    capture: Callable[[], T],
    count: int,
) -> list[T]:
    """Captures `count` copies, and checks that each runs as `eager` does."""
    weights = dict.fromkeys(weight for segment in segments for weight in segment.weights)
    grads = [weight.main_grad for weight in weights if weight.main_grad is not None]

    def outcome(of: T) -> tuple[Sequence[Tensor], Tensor]:
        """Copies of the weights' gradients might not fit, so their norms stand for them."""
        for grad in grads:
            grad.zero_()
        results = run(of)
        norms = [torch.linalg.vector_norm(grad, dtype=torch.float32) for grad in grads]
        return results, torch.stack(norms) if norms else results[0].new_empty(0)

    with capturer.on_own_stream():
        expected, expected_norms = outcome(eager)
    torch.cuda.empty_cache()  # A graph's pool cannot use what the eager pass has freed.
    with group.diverted(BetweenGraphs(group, capturer)):
        copies = [capture() for _ in range(count)]
    for copy in copies:
        results, norms = outcome(copy)
        is_off = ~torch.isclose(norms, expected_norms, _TOLERANCE, atol=0, equal_nan=True)
        (output, *of_input), (eager_output, *eager_of_input) = results, expected
        has_other_grads = any(map(partial(differs, tolerance=_TOLERANCE), of_input, eager_of_input))
        if differs(output, eager_output) or has_other_grads or is_off.any():
            raise ReplayDiffers(f"a replay differs from the eager pass, from {segments[0].name} on")
    return copies


def _round_trip(
    segments: list[Segment],
    splits_backward: bool,
    x: Tensor,
    grad: Tensor,
    batch: MicroBatch,
    tape: Tape,
) -> list[Tensor]:
    """The output and, unless the input is the tokens, its gradient."""
    tape.start_forward(x, batch)
    for segment in segments:
        tape.forward(segment)
    results = [tape.result()]
    tape.start_backward(grad)
    for segment in reversed(segments):
        tape.backward(segment)
    results.append(tape.result())
    for segment in segments[::-1] * splits_backward:
        tape.weight_gradients(segment)
    return [result for result in results if result is not None]
