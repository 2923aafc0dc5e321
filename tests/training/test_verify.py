import math
from functools import partial

import pytest

from megatron import UserError
from megatron.cli import main
from megatron.optim.bucket import Bucket
from megatron.training.verify import verify
from tests.harness import LLAMA, command, layout, on_ranks


@pytest.mark.parametrize(
    "flags",
    [
        f"{layout(2, 2, 2)} --sequence-parallel --zero-stage 3 --pipeline-schedule zb-v",
        f"{layout(dp=2)} --fp16 --initial-loss-scale 1e7 --dataloader-type cyclic",
        f"{layout(tp=2, pp=2)} {LLAMA} --bf16 --scale-down --num-layers 96 --hidden-size 12288 "
        "--num-layers-per-virtual-pipeline-stage 24",
        f"{layout(tp=2)} --bf16 --lr 1e-2 --seed 2 --steps 8",
    ],
    ids=["3d", "fp16", "scaled down", "rounding does not grow"],
)
def test_a_correct_layout_passes_and_saves_nothing(flags, tmp_path):
    chain = f"--save {tmp_path}/run --load {tmp_path}/run"
    main(["verify", *command("--train-iters 30 --steps 2", flags, chain)])
    assert not list(tmp_path.iterdir())


def test_the_report_names_the_tensor_that_differs_most(capsys):
    main(["verify", *command("--train-iters 9 --micro-batch-size 1 --log-level info")])
    *_, step, verdict = capsys.readouterr().out.splitlines()
    assert step.startswith("iteration 3: loss") and "largest gradient difference 0.0e+00 in" in step
    assert verdict == "TP 1 x PP 1 x DP 1 matches one process, within 0.001."


def test_a_finished_run_is_checked_on_its_weights(tmp_path, capsys):
    flags = command(f"--train-iters 1 --save {tmp_path} --load {tmp_path} --log-level info")
    main(["pretrain", *flags])
    main(["verify", *flags])
    said = capsys.readouterr().out
    assert "has finished" in said and "matches one process" in said


def without_the_sum_over_tied_stages(job, world):
    world.across_stages = lambda ranks: silenced(type(world).across_stages(world, ranks))
    verify(job, world, steps=1)


def silenced(group):
    return type(group)(group.rank, group.size, None)


def with_a_nan_in_the_layout_alone(job, world):
    reduce = Bucket.start_reduce

    def spoil(bucket):
        if bucket.sharding.group.size > 1:
            bucket.weights[0].main_grad.fill_(math.nan)
        reduce(bucket)

    Bucket.start_reduce = spoil
    verify(job, world, steps=1)


def test_a_nan_is_not_taken_for_an_overflow():
    with pytest.raises(UserError, match="iteration 1 the gradient norm is nan"):
        on_ranks(with_a_nan_in_the_layout_alone, "--train-iters 3", layout(dp=2))


def test_a_removed_reduction_is_found_by_name():
    """Pitfall: layout-dependent numerics."""
    with pytest.raises(
        UserError, match=r"gradient of embedding\.words differs .* 1 of 52 are past"
    ):
        on_ranks(without_the_sum_over_tied_stages, "--train-iters 1", layout(pp=2))
    assert on_ranks(partial(verify, steps=1), "--train-iters 1", layout(pp=2)) == [None, None]


@pytest.mark.parametrize(
    "flags", ["--bf16", "--hidden-size 256 --num-attention-heads 8 --num-layers 1"]
)
def test_a_gradient_that_is_all_rounding_is_no_difference(flags):
    """Without rotation, the bias of the keys' norm changes no softmax."""
    found = on_ranks(
        partial(verify, steps=1), "--train-iters 1 --qk-layernorm", layout(tp=2), flags
    )
    assert found == [None, None]
