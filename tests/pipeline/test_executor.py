import warnings

import pytest
import torch

from megatron.engine.engine import Engine
from megatron.training.batches import BatchReader
from tests.harness import assemble, assert_same_tensors, copied, layout, on_ranks

SCHEDULES = ["gpipe", "1f1b", "interleaved", "zb-h1", "zb-v"]


def gradients_of(engine):
    return copied(("gradient", piece) for piece in engine.state.gradient_shards())


def the_same_batch_twice(job, world):
    engine, reader = (
        Engine(job.engines[0], world),
        BatchReader(job.config, job.tokenizer.eod, world),
    )
    (batches,) = reader.read(job.corpus.train, [range(8)])
    inputs, gradients = [], []
    for layer in engine.layers:
        if layer.index:
            layer.module.register_forward_pre_hook(
                lambda _, args: inputs.append((args[0].is_leaf, args[0].grad))
            )
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            engine.compute_gradients(batches)
            gradients.append(gradients_of(engine))
    return [str(each.message) for each in caught], inputs, gradients


@pytest.mark.parametrize("schedule", ["1f1b", "zb-v"])
def test_the_leaf_rule_raises_no_warning_and_carries_no_gradient_over(schedule):
    flags = f"--train-iters 1 {layout(pp=2)} --pipeline-schedule {schedule}"
    caught, inputs, gradients = zip(*on_ranks(the_same_batch_twice, flags), strict=True)
    assert caught == ([], [])
    assert {each for of_rank in inputs for each in of_rank} == {(True, None)}
    first, second = (assemble(a + b) for a, b in zip(*gradients, strict=True))
    assert_same_tensors(second, first, rtol=0, atol=0)


def test_reading_grad_of_a_non_leaf_is_what_the_test_above_would_catch():
    with pytest.warns(UserWarning, match="grad attribute of a Tensor that is not a leaf"):
        assert (torch.ones(1, requires_grad=True) * 2).grad is None


def with_changing_shapes(job, world):
    engine, reader = (
        Engine(job.engines[0], world),
        BatchReader(job.config, job.tokenizer.eod, world),
    )

    def batches(length, samples):
        (whole,) = reader.read(job.corpus.train, [range(samples)])
        fields = "tokens", "labels", "loss_mask", "positions"
        return [
            type(each)(
                *(getattr(each, f)[:, :length].contiguous() for f in fields),
                None,
                each.first_sample,
            )
            for each in whole
        ]

    measured = []
    for length, samples in (8, 8), (13, 2), (5, 6):
        stats = engine.compute_gradients(batches(length, samples))
        engine.update(stats, lr=1e-3)
        measured += stats[:2]
    return [*measured, engine.evaluate([batches(16, 8), batches(3, 2)])]


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_length_and_micro_batch_count_may_change_between_steps(schedule):
    """Pitfall: pipeline shape assumption."""
    (expected,) = on_ranks(with_changing_shapes, "--train-iters 1")
    flags = f"--train-iters 1 {layout(pp=2)} --pipeline-schedule {schedule}"
    assert on_ranks(with_changing_shapes, flags) == [pytest.approx(expected, rel=1e-5)] * 2
