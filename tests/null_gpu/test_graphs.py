"""Training with CUDA graphs: what a replay issues, when graphs are used, and their memory."""

from functools import partial
from unittest import mock

import pytest
import torch

from megatron.config.notices import log as notices
from megatron.pipeline.capture import _round_trip
from megatron.pipeline.tape import EagerTape
from megatron.planner.cluster import Cluster
from megatron.planner.memory import eager_memory, estimate_memory
from megatron.planner.workload import Workload
from megatron.training.loop import Trainer
from tests.null_gpu.harness import (
    LLAMA,
    NO_DROPOUT,
    assert_same_work,
    deadlock,
    failing_capture,
    layout,
    on_ranks,
    races,
    recording,
    rig,
    run,
)
from tests.null_gpu.log import Buffer, Log

#: TP's messages then travel in two halves.
CHUNKED = "--seq-length 1024 --max-position-embeddings 1024 --mock-data"
WARMING_UP = "--bf16 --lr-warmup-iters 3 --train-iters 4"


def replayed(log):
    return Log(call for call in log if call.graph)


def with_messages(log):
    return Log(call for call in log if call.graph or call.kind == "nccl")


def later_micro_batch(job, world):
    """The logs of one that no capture has seen: by graph, and eagerly. And the weights' tensors."""
    with recording():
        trainer = Trainer(job, world)
        next(trainer.iterations())
        executor, splits = trainer.engine._executor, job.layout.schedule.splits_backward
        (batches,) = trainer._reader.read(job.corpus.train, [range(40, 48)])
        batch, (number, stage) = batches[-1], max(executor.stages.items())
        assert batch.first_sample_on_device is not None
        x, grad = executor.buffer(batch) if number else batch.tokens, executor.buffer(batch)
        passes = [
            partial(_round_trip, stage.segments, splits, x, grad, batch, tape)
            for tape in (stage.graph_tapes[-1], EagerTape(splits))
        ]
        if executor.loss:
            inputs = (
                executor.residual.to_whole(grad),
                batch,
                torch.full((), 0.25, device=world.device),
            )
            passes += [partial(executor.loss.graph, *inputs)]
            passes += [partial(executor.loss.forward_and_backward, *inputs)]
        logs = []
        for each in passes:
            with recording() as log:
                each()
            logs.append(log)
    weights = [weight for layer in trainer.engine.layers for weight in layer.weights]
    for by_graph, eager in zip(logs[::2], logs[1::2], strict=True):
        fixed = [*weights, *(weight.main_grad for weight in weights)]
        assert_same_work(with_messages(by_graph), eager, fixed)
    drawn = (call.arguments.get("first_sample") for call in replayed(logs[0]).of("triton"))
    return {each.value for each in drawn if each}, len(replayed(logs[0]).launches)


@pytest.mark.parametrize(
    "flags",
    [
        "",
        f"{LLAMA} --checkpoint-activations --attention-dropout 0",
        f"{layout(pp=2)} --pipeline-schedule zb-v",
        layout(tp=2),
        f"{layout(tp=2)} --sequence-parallel {CHUNKED}",
    ],
    ids=["gpt", "llama", "zb-v", "tp", "sequence parallel"],
)
def test_a_replay_for_a_later_micro_batch_issues_what_eager_would(flags):
    for first_samples, launches in on_ranks(later_micro_batch, "--bf16", flags):
        assert first_samples == {46} and launches > 20


def own_kernels(log):
    """With their scalars, and the sample whose masks they draw."""
    return [
        (call.name, call.grid, {
            name: each.value if isinstance(each, Buffer) else each
            for name, each in call.arguments.items()
            if name == "first_sample" or not isinstance(each, Buffer)
        })
        for call in log.of("triton")
    ]  # fmt: skip


def test_a_later_step_draws_the_masks_and_takes_the_rate_of_an_eager_run():
    (graphed,), (eager,) = (
        run("pretrain", *rig(WARMING_UP, flag)) for flag in ("", "--cuda-graph-impl none")
    )
    assert not eager.of("capture") and len(replayed(graphed.step(2)).launches) > 400
    assert own_kernels(graphed.step(2)) != own_kernels(graphed.step(3))
    for step in 2, 3, 4:
        assert own_kernels(graphed.step(step)) == own_kernels(eager.step(step))
        assert len(graphed.step(step).syncs) == 1 and not graphed.step(step).of("capture")


@pytest.mark.parametrize(
    "flags",
    [
        f"{layout(pp=2, dp=2)} --pipeline-schedule interleaved",
        f"{layout(tp=2)} {CHUNKED}",
        f"{layout(tp=2, pp=2)} --sequence-parallel {CHUNKED} --pipeline-schedule zb-h1",
    ],
    ids=["pp and dp", "tp", "sequence parallel"],
)
def test_messages_stay_between_the_graphs(flags):
    logs = run("pretrain", *rig("--bf16", flags))
    assert not deadlock(logs)
    for log in logs:
        step = log.step(3)
        assert step.of("nccl") and not replayed(step).of("nccl") and not races(log)
        assert all(call.graph for call in step.of("gemm"))


def obstacle(job, world):
    return job.graph_obstacle


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (f"{layout(dp=2)} --zero-stage 2", "ZeRO-2 moves its buffers"),
        ("--reset-attention-mask", "the documents' lengths vary"),
    ],
)
def test_what_rules_graphs_out(flags, expected):
    assert set(on_ranks(obstacle, "--bf16", flags)) == {expected}


def with_a_failing_capture(job, world):
    warnings = []
    with mock.patch.object(notices, "warning", warnings.append):
        iterations = Trainer(job, world).iterations()
        with failing_capture(0 if world.is_last else 4):
            next(iterations)
        with recording() as log:
            next(iterations)
    return warnings, len(replayed(log)), len(log.of("gemm"))


@pytest.mark.parametrize("flags", [f"{layout(pp=2)} --pipeline-schedule zb-h1", layout(tp=2)])
def test_a_failing_capture_is_named_once_and_all_ranks_go_on_eagerly(flags):
    (silent, *first), ((warning,), *last) = on_ranks(with_a_failing_capture, "--bf16", flags)
    assert not silent
    assert warning.startswith("CUDA graphs failed on rank 0, so the run goes on without them: ")
    assert first[0] == last[0] == 0 and min(first[1], last[1]) >= 4 * 2 * 12


def beside_another_process(job, world):
    free, total = torch.cuda.mem_get_info()
    taken = torch.empty(free - total // 20, dtype=torch.uint8, device=world.device)
    with mock.patch.object(notices, "warning") as warning:
        next(Trainer(job, world).iterations())
    del taken
    return warning.call_args.args[0]


def test_graphs_give_way_where_they_leave_too_little_memory():
    (warning,) = on_ranks(beside_another_process, "--bf16")
    assert warning.endswith("without them: they leave too little of the card's memory free.")


def planned_and_reserved(job, world):
    work = Workload(job.config.engine, job.topology, job.layout, Cluster.here(world.device, 8))
    trainer = Trainer(job, world)
    next(trainer.iterations())
    torch.cuda.reset_peak_memory_stats()
    trainer.run()
    eager, planned = (
        each(work)[world.pp_group.rank].peak for each in (eager_memory, estimate_memory)
    )
    return job.graph_obstacle, eager, planned, torch.cuda.max_memory_reserved()


LARGE = f"""
    --bf16 {NO_DROPOUT} --mock-data --hidden-size 1024 --num-attention-heads 16 --seq-length 1024
    --max-position-embeddings 1024 --micro-batch-size 16 --global-batch-size 64 --num-layers 8
    --vocab-size 32000 --eval-iters 1
"""


@pytest.mark.parametrize(
    "flags",
    [
        "",
        f"{layout(pp=2)} --pipeline-schedule interleaved --checkpoint-activations",
        f"{layout(tp=2, pp=2)} --sequence-parallel",
    ],
    ids=["alone", "interleaved", "sequence parallel"],
)
def test_the_planner_counts_the_graphs_memory(flags):
    for obstacle, eager, planned, reserved in on_ranks(planned_and_reserved, LARGE, flags):
        assert obstacle is None and planned > 1.1 * eager
        assert planned == pytest.approx(reserved, rel=0.06)
