"""Copies of a weight stay equal bit for bit, and all ranks take a step or none does."""

import math
from functools import partial

import pytest
import torch

from megatron import UserError
from megatron.optim.replicas import drifted_tensors
from megatron.training.loop import Trainer
from tests.harness import copied, layout, on_ranks, train


def weight_named(trainer, name):
    weights = (weight for layer in trainer.engine.layers for weight in layer.weights)
    return next((weight for weight in weights if weight.global_name == name), None)


def copies_after_each_step(job, world):
    trainer, states = Trainer(job, world), []
    for _ in trainer.iterations():
        optimizer = trainer.engine.optimizer
        working = [("working", p) for m in optimizer.masters for p in m.bucket.resident_shards()]
        shards = copied([*working, *optimizer.owned_shards()])
        states.append({(kind, p.name, p.box): p.values.tobytes() for kind, p in shards})
        assert not drifted_tensors(optimizer, world)
    return states


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        (f"{layout(tp=2)} --train-iters 6", "blocks.0.mlp_norm.weight"),
        (f"{layout(tp=2)} --train-iters 6 --sequence-parallel", "blocks.0.mlp_norm.weight"),
        (f"{layout(pp=2, dp=2)} --train-iters 5", "embedding.words"),
    ],
    ids=["tp2", "tp2-sequence", "tied-zero1"],
)
def test_weights_masters_and_moments_never_part(flags, name):
    """Pitfall: replica drift."""
    of_ranks = on_ranks(
        copies_after_each_step, flags, "--bf16 --clip-grad 0.01 --micro-batch-size 4"
    )
    for states in zip(*of_ranks, strict=True):
        first, other = states[0], states[len(states) // 2]
        shared = first.keys() & other.keys()
        kinds = {kind for kind, of_name, _ in shared if of_name == name}
        assert kinds == {"working", "weight", "exp_avg", "exp_avg_sq"}
        assert all(first[key] == other[key] for key in shared)


def with_one_copy_altered(job, world, name):
    trainer = Trainer(job, world)
    if world.is_last:
        weight = weight_named(trainer, name).detach().view(-1)
        weight[0] = weight[0] + 0.125
    trainer.run()


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        (f"{layout(tp=2)} --sequence-parallel", "blocks.2.mlp_norm.weight"),
        (layout(pp=2), "embedding.words"),
        (f"{layout(dp=2)} --zero-stage 0", "blocks.1.attention.qkv.weight"),
    ],
    ids=["tp", "tied", "dp"],
)
def test_a_planted_change_is_reported_by_name(flags, name):
    work = partial(with_one_copy_altered, name=name)
    with pytest.raises(UserError, match=f"after iteration 2, .* differ: {name}. Resume"):
        on_ranks(work, flags, "--train-iters 4 --check-replicas-interval 2")


def with_an_infinity_in_step_2(job, world):
    trainer, records = Trainer(job, world), []
    state, finish = trainer.engine.state, trainer.engine.state.finish_gradients

    def spoil():
        if world.rank == 1 and len(records) == 1:
            weight_named(trainer, "blocks.0.mlp.up.bias").main_grad[3] = math.inf
        finish()

    state.finish_gradients = spoil
    for each in trainer.iterations():
        shards = copied(trainer.engine.optimizer.owned_shards())
        records.append((each, b"".join(shard.values.tobytes() for _, shard in shards)))
    return records


def test_an_infinity_on_one_rank_skips_the_step_on_all():
    """Pitfall: grad norm accounting."""
    flags = f"--train-iters 3 --lr-decay-style linear {layout(2, 2, 2)}"
    for (first, a), (second, b), (third, c) in on_ranks(with_an_infinity_in_step_2, flags):
        assert [each.stats.overflowed for each in (first, second, third)] == [False, True, False]
        assert a == b != c
        assert first.learning_rate == second.learning_rate > third.learning_rate
        assert third.consumed_samples == 24


def test_a_long_row_of_overflows_stops_the_run():
    with pytest.raises(UserError, match="not finite for 100 iterations in a row"):
        train("--train-iters 200 --num-layers 1 --global-batch-size 2 --fp16 --loss-scale 1e30")


@pytest.mark.parametrize(
    "flags", ["", f"{layout(2, 2, 2)} --pad-vocab-size-to 256"], ids=["alone", "3d"]
)
def test_zeros_and_the_weight_norm_count_each_real_element_once(flags):
    logs = "--log-num-zeros-in-grad --log-params-norm --log-interval 1"
    run = train("--train-iters 1 --max-position-embeddings 20", logs, flags)
    zeros = sum(int((gradient == 0).sum()) for gradient in run.first_gradients.values())
    assert run.iterations[0].stats.zeros == zeros >= 4 * 32
    weights = torch.cat([weight.flatten() for weight in run.final["weight"].values()])
    assert run.iterations[0].weight_norm == pytest.approx(weights.norm().item(), rel=1e-5)
