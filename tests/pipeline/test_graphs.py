"""The values that graphs give, with a stand-in that replays ATen's operations on a CPU.

Like a CUDA graph it runs no Python, and knows only the tensors and the scalars of its capture.
"""

import contextlib
import dataclasses
import logging
from functools import partial
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megatron.engine import graphs
from megatron.kernels import cpu, dispatch, matmul, reference
from megatron.model.context import DropoutSite
from megatron.parallel import residual
from megatron.pipeline import capture
from megatron.pipeline.schedules import Schedule
from megatron.training.loop import Trainer
from tests.harness import assert_same_run, joined, layout, on_ranks, record_trainer, train_once

RUN = "--train-iters 3 --attention-backend softmax --eval-iters 1 --eval-interval 2"


def is_view(function, result, args):
    """`reshape` and `to` may be, or may copy."""
    return function.is_view and torch._C._is_alias_of(tree_leaves(result)[0], args[0])


class Recorded(TorchDispatchMode):
    replays = 0

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if not (
            function.__name__.startswith(("set_", "new_empty")) or is_view(function, result, args)
        ):
            self.calls.append((partial(function, *args, **(kwargs or {})), result))
        return result

    @torch.no_grad()
    def replay(self):
        Recorded.replays += 1
        for call, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(call()), strict=False):
                if isinstance(old, torch.Tensor) and old is not new:
                    old.copy_(new)


class Capturer:
    def __init__(self, device):
        self.on_own_stream = contextlib.nullcontext

    def capture(self, work, after=None):
        with Recorded() as self._graph:
            return self._graph, work()

    def cut(self, call):
        self._graph.calls.append((call, None))


def train_with_graphs(job, world, ranks_that_bake=()):
    """The run, its replays after the first iteration, and the warnings."""
    draw, warnings = DropoutSite.draw, []

    def as_on_a_gpu(site, batch, training):
        dropout = draw(site, batch, training)
        return dropout and dropout._replace(first_sample=batch.first_sample_on_device)

    with (
        dispatch.substituted(world.device, reference),
        mock.patch.object(reference, "fill_normal", cpu.fill_normal),
        # The stand-in cannot see our C++ products.
        mock.patch.multiple(matmul, _gemm_is_faster=lambda: False, _MOST_ROWS_UNPACKED=0),
        mock.patch.object(capture, "GraphCapturer", Capturer),
        mock.patch.object(graphs, "_leave_room", lambda device: True),
        mock.patch.object(residual, "LEAST_TOKENS_TO_CHUNK", 1),
        mock.patch.object(
            DropoutSite, "draw", draw if world.rank in ranks_that_bake else as_on_a_gpu
        ),
        mock.patch.object(logging.getLogger("megatron"), "warning", warnings.append),
    ):
        trainer = Trainer(
            dataclasses.replace(
                job, engines=[dataclasses.replace(job.engines[0], graph_obstacle=None)]
            ),
            world,
        )
        trainer.engine._has_graphs, Recorded.replays = None, 0
        return record_trainer(trainer), trainer.engine._has_graphs and Recorded.replays, warnings


@pytest.mark.parametrize(
    "flags",
    [
        "--checkpoint-activations --checkpoint-num-layers 2",
        "--micro-batch-size 8",
        layout(dp=2),
        layout(tp=2),
        f"{layout(tp=2, pp=2)} --sequence-parallel --checkpoint-activations",
        f"{layout(pp=2)} --pipeline-schedule gpipe",
        f"{layout(pp=2)} --pipeline-schedule interleaved",
        f"{layout(pp=2)} --pipeline-schedule zb-v",
    ],
    ids=["recomputed", "one pass", "dp", "tp", "sequence parallel", "gpipe", "interleaved", "zb-v"],
)
def test_a_run_with_graphs_is_the_same_run(flags):
    runs, replays, warnings = zip(*on_ranks(train_with_graphs, RUN, flags), strict=True)
    assert not any(warnings) and min(replays) > 20
    assert_same_run(joined(runs), train_once(RUN))


def test_a_graph_with_a_baked_in_sample_is_named_once_and_dropped_on_all_ranks():
    work = partial(train_with_graphs, ranks_that_bake=[0])
    runs, replays, warnings = zip(*on_ranks(work, RUN, layout(pp=2)), strict=True)
    assert not any(replays)
    assert warnings == (
        [],
        [
            "CUDA graphs failed on rank 0, so the run goes on without them: a replay differs from "
            "the eager pass, from embedding on."
        ],
    )
    assert_same_run(joined(runs), train_once(RUN))


@pytest.mark.parametrize(
    ("name", "chunks", "rank", "expected"),
    [
        ("gpipe", 1, 3, {3: 12}),
        ("1f1b", 1, 0, {0: 4}),
        ("1f1b", 1, 3, {3: 1}),
        ("zb-h1", 1, 3, {3: 4}),
    ],
)
def test_the_micro_batches_in_flight_are_those_of_the_papers(name, chunks, rank, expected):
    assert Schedule(name, 4, chunks).most_in_flight(rank, 12) == expected
