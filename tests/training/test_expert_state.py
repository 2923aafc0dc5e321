"""What a mixture carries from step to step survives checkpoints, overflows and rollbacks."""

import itertools
import math

import pytest
import torch

from megatron.training.loop import Trainer
from tests.harness import assert_same_tensors, joined, layout, on_ranks, record_trainer, train_once
from tests.optim.test_replicas import weight_named
from tests.training import test_spikes as spikes
from tests.training.test_expert_faults import BALANCED, BIASED, RUN
from tests.training.test_experts import EP2, ETP1

STATEFUL = f"{BIASED} {BALANCED} --moe-router-bias-update-rate 0.05"
EP4 = "--expert-model-parallel-size 4"
slow = pytest.mark.slow


def buffers(trainer):
    return {shard.name: shard.values.tolist() for shard in trainer.engine.built_in_buffers()}


def with_buffers(job, world):
    trainer = Trainer(job, world)
    return buffers(trainer), record_trainer(trainer), buffers(trainer)


def train_with_buffers(*flags):
    """Each rank's buffers must equal those of the others that hold the layer."""
    before, runs, after = zip(*on_ranks(with_buffers, RUN, STATEFUL, *flags), strict=True)
    run = joined(runs)
    for state, of_ranks in (run.initial, before), (run.final, after):
        whole = {name: values for own in of_ranks for name, values in own.items()}
        assert all(own.items() <= whole.items() for own in of_ranks)
        state["buffer"] = {name: torch.tensor(values) for name, values in whole.items()}
    return run


@pytest.mark.parametrize(
    "spreads",
    [
        ["", f"{layout(cp=2)} {EP2}"],
        pytest.param([layout(pp=4), f"{layout(dp=4)} {EP4}", ""], marks=slow),
        pytest.param(
            [
                f"{layout(tp=2, dp=2)} {ETP1} {EP2} --zero-stage 3",
                f"{layout(tp=2, cp=2)} {EP2} --sequence-parallel",
                f"{layout(cp=4)} --zero-stage 2 --optimizer-cpu-offload",
                f"{layout(tp=4)} --expert-tensor-parallel-size 2",
            ],
            marks=slow,
        ),
    ],
    ids=["ep and cp", "pp4 to ep4", "etp and zero"],
)
def test_a_checkpoint_moves_between_expert_and_context_sizes(spreads, tmp_path):
    """Megatron-LM 1517: the moments failed to load at another EP."""
    flags = f"--num-layers 4 --train-iters {len(spreads)}"
    chain = f"--save {tmp_path} --load {tmp_path} --exit-interval 1"
    runs = [train_with_buffers(flags, chain, spread) for spread in spreads]
    for saved, loaded in itertools.pairwise(runs):
        assert saved.final.keys() == {"weight", "exp_avg", "exp_avg_sq", "buffer"}
        assert saved.final["buffer"]["blocks.3.mlp.router.expert_bias"].any()
        assert_same_tensors(loaded.initial, saved.final, rtol=0, atol=0)
    expected = train_with_buffers(flags)
    assert [run.losses[0] for run in runs] == pytest.approx(expected.losses, rel=1e-5)
    assert_same_tensors(runs[-1].final["buffer"], expected.final["buffer"], rtol=0, atol=0)


@pytest.mark.parametrize("spread", ["", pytest.param(f"{layout(dp=2)} {EP2}", marks=slow)])
def test_a_resume_is_exact(spread, tmp_path):
    flags = f"--train-iters 4 --bf16 --moe-input-jitter-eps 0.1 {spread}"
    chain = f"--save {tmp_path} --load {tmp_path} --exit-interval 2"
    *_, resumed, whole = (train_with_buffers(flags, more) for more in (chain, chain, ""))
    assert resumed.losses == whole.losses[2:]
    assert_same_tensors(resumed.final, whole.final, rtol=0, atol=0)


@slow
def test_a_rollback_takes_the_bias_and_the_shares_back_too(tmp_path):
    flags = f"--num-experts 4 {STATEFUL}"
    expected = train_once(spikes.RUN, flags, "--skip-train-iteration-range 9-13")
    assert spikes.run(tmp_path, flags, rare=[11]) == expected.losses


def with_one_expert_overflowing_in_step_2(job, world):
    trainer, steps = Trainer(job, world), []
    state, finish = trainer.engine.state, trainer.engine.state.finish_gradients

    def spoil():
        finish()
        if world.rank == 1 and len(steps) == 1:
            weight_named(trainer, "blocks.0.mlp.experts.up.weight").main_grad[0] = math.inf

    state.finish_gradients = spoil
    for each in trainer.iterations():
        steps.append((each.stats, buffers(trainer)))
    return steps


@slow
def test_an_overflow_in_one_expert_moves_no_bias_and_no_share_on_any_rank():
    """The norm also shows that fp16's headroom is taken off experts that have no replica."""
    flags = f"{RUN} {STATEFUL} --train-iters 3"
    fp16 = f"--fp16 --initial-loss-scale 1024 {layout(dp=2)} {EP2}"
    for steps in on_ranks(with_one_expert_overflowing_in_step_2, flags, fp16):
        stats, (first, second, third) = zip(*steps, strict=True)
        assert [each.overflowed for each in stats] == [False, True, False]
        assert first == second != third
        assert stats[0].grad_norm == pytest.approx(train_once(flags).norms[0], rel=1e-2)
