"""One run, any layout: with dropout, and with no shared checkpoint."""

import itertools

import pytest
import torch

from megatron.data.indexed import write_dataset
from megatron.parallel.group import Group
from megatron.parallel.residual import ResidualStream
from tests.harness import assert_same_run, assert_same_tensors, layout, train, train_once
from tests.training import sweep

RUN = "--train-iters 4 --eval-iters 1 --eval-interval 3"
LONG = "--train-iters 20 --micro-batch-size 4"
GRIDS = [*itertools.product((1, 2), repeat=3), (1, 4, 1), (4, 1, 1)]


def test_the_run_that_layouts_are_compared_on_learns_clips_and_drops():
    run = train_once(LONG)
    assert run.losses[:4] == pytest.approx(train_once(RUN).losses, rel=1e-5)
    assert run.losses[-1] < run.losses[0] - 0.4
    assert min(run.norms) > 0.5
    for dropout in "--hidden-dropout", "--attention-dropout":
        assert train("--train-iters 1", dropout, 0).norms[0] != pytest.approx(
            run.norms[0], rel=1e-4
        )


@pytest.mark.parametrize(("tp", "pp", "dp"), GRIDS)
@pytest.mark.parametrize(
    "options",
    [
        "--zero-stage 1 --micro-batch-size 4 --distributed-backend gloo",
        "--zero-stage 0 --checkpoint-activations",
    ],
    ids=["zero1-gloo", "zero0-recompute"],
)
def test_a_grid_matches_one_process(tp, pp, dp, options):
    assert_same_run(train(RUN, layout(tp, pp, dp), options), train_once(RUN))


def test_twenty_steps_do_not_drift_apart():
    assert_same_run(train(LONG, layout(2, 2, 2)), train_once(LONG))


@pytest.mark.parametrize(
    "flags",
    [
        "--micro-batch-size 1",
        "--attention-backend softmax",
        f"{layout(dp=2)} --zero-stage 3 --optimizer-cpu-offload",
        f"--micro-batch-size 8 {layout(pp=4)} --pipeline-schedule zb-h1",
        f"--micro-batch-size 8 {layout(pp=2)} --pipeline-schedule zb-v",
        f"{layout(pp=2)} --num-layers-per-virtual-pipeline-stage 1",
        f"{layout(pp=3)} --pp-partition-method 'type:transformer|embedding'",
        f"{layout(pp=6)} --pp-partition-method parameters --micro-batch-size 4",
    ],
)
def test_other_settings_match_too(flags):
    assert_same_run(train(RUN, flags), train_once(RUN))


@pytest.mark.parametrize("flags", ["", "--sequence-parallel"])
def test_tokens_that_travel_in_chunks_match_one_process(flags):
    """Of three samples, so that both a chunk and a rank's share end inside one."""
    run = """
        --train-iters 2 --num-layers 2 --seq-length 684 --max-position-embeddings 684
        --micro-batch-size 3 --global-batch-size 3
    """
    assert ResidualStream(Group(0, 2)).chunks(3 * 684) == 2
    assert_same_run(train(run, layout(tp=2), flags), train_once(run))


@pytest.mark.parametrize("setting", sweep.draw(14, most_ranks=8), ids=sweep.name_of)
def test_a_random_sweep_over_every_option(setting):
    sweep.check(setting)


@pytest.mark.slow
@pytest.mark.parametrize("setting", sweep.draw(4, 4, options=sweep.OPTIONS), ids=sweep.name_of)
def test_a_random_sweep_with_experts_and_context_parallelism(setting):
    sweep.check(setting)


@pytest.mark.parametrize(
    ("precision", "run"),
    [
        ("--bf16", LONG),
        ("--bf16 --fp32-residual-connection", RUN),
        ("--fp16 --initial-loss-scale 1024", RUN),
        ("--fp16 --loss-scale 512 --accumulate-allreduce-grads-in-fp32", RUN),
    ],
    ids=["bf16", "bf16-fp32-residual", "fp16", "fp16-fp32-gradients"],
)
def test_sixteen_bits_follow_float32_on_any_layout(precision, run):
    alone = train(run, precision)
    spread = train(run, precision, layout(2, 2, 2), "--micro-batch-size 4 --sequence-parallel")
    for other in spread, train_once(run):
        assert other.losses == pytest.approx(alone.losses, abs=1e-2)
        assert other.norms == pytest.approx(alone.norms, rel=5e-2)
    assert alone.losses != train_once(run).losses


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_bf16_gradients_are_summed_without_rounding_away(stage, tmp_path):
    """Pitfall: low-precision state. Every sample of this corpus is the same."""
    write_dataset(tmp_path / "same", [[*range(16)] * 257])
    flags = f"""
        --train-data-path {tmp_path}/same --bf16 --num-layers 1 --train-iters 1
        --micro-batch-size 1 --hidden-dropout 0 --attention-dropout 0
    """
    once = train(flags, "--global-batch-size 1").first_gradients
    often = train(flags, f"--global-batch-size 128 --zero-stage {stage}", layout(dp=2))
    for name, gradient in often.first_gradients.items():
        assert torch.dist(gradient, once[name]) <= 1e-4 * once[name].norm(), name


def test_offload_rounds_sixteen_bit_weights_as_the_plain_path_does(monkeypatch):
    monkeypatch.setattr("megatron.optim.offload._CHUNK", 1000)
    plain, offloaded = (train("--train-iters 4 --bf16", f) for f in ("", "--optimizer-cpu-offload"))
    assert_same_tensors(offloaded.final, plain.final, rtol=0, atol=0)


def test_validation_and_recomputation_change_no_training_loss():
    """Pitfall: RNG coupling."""
    flags = "--train-iters 3 --hidden-dropout 0.3 --attention-dropout 0.3", layout(tp=2)
    plain = train(*flags)
    for toggle in "--eval-iters 2 --eval-interval 2 --num-workers 5", "--checkpoint-activations":
        toggled = train(*flags, toggle)
        assert toggled.losses == plain.losses
        assert_same_tensors(toggled.final, plain.final, rtol=0, atol=0)


def test_another_seed_is_another_run():
    other = train("--train-iters 1 --seed 5").initial["weight"]["embedding.words"]
    assert not torch.equal(other, train_once(RUN).initial["weight"]["embedding.words"])
