"""Compares runs of a mixture of experts as `verify` does, so that a flipped tie fails nothing."""

import functools
from functools import partial

import pytest
import torch

from megatron.training.loop import Trainer
from megatron.training.routes import Choices, RouteRecorder, RouteReplayer
from tests.harness import assert_same_run, joined, on_ranks, perturbed, record_trainer


def assert_same_mixture(flags, spread):
    expected, routes = _alone(flags)
    run = joined(on_ranks(partial(_replaying, routes=routes), flags, spread, customize=perturbed))
    assert_same_run(run, expected)
    for step, its in zip(run.iterations, expected.iterations, strict=True):
        assert step.metrics == pytest.approx(its.metrics, rel=1e-4)


@functools.cache
def _alone(flags):
    return on_ranks(_recording, flags, customize=perturbed)[0]


def _recording(job, world):
    trainer, routes = Trainer(job, world), []
    recorder = RouteRecorder(trainer.engine)

    def keep():
        routes.append({name: [t.numpy() for t in own] for name, own in recorder.take().items()})

    _around_each_batch(trainer.engine, lambda _: None, keep)
    return joined([record_trainer(trainer)]), routes


def _replaying(job, world, routes):
    trainer, routes = Trainer(job, world), iter(routes)
    replayer = RouteReplayer(trainer.engine)

    def give(batches):
        for name, arrays in next(routes).items():
            replayer.give(name, Choices(*map(torch.from_numpy, arrays)), batches)

    def judge():
        for name, flips in replayer.flips(1e-3).items():
            flips.judge(name, 1e-3)

    _around_each_batch(trainer.engine, give, judge)
    return record_trainer(trainer)


def _around_each_batch(engine, before, after):
    compute, evaluate = engine.compute_gradients, engine.evaluate

    def watched(global_batches):
        for batches in global_batches:
            before(batches)
            yield batches
            after()

    engine.compute_gradients = lambda batches: [*map(compute, watched([batches]))].pop()
    engine.evaluate = lambda global_batches: evaluate(watched(global_batches))
