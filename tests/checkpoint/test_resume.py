"""Stopping and resuming changes nothing on the same layout, and only rounding on another."""

import pytest
import torch

from megatron import UserError
from megatron.checkpoint.load import Checkpoint
from megatron.cli import main
from megatron.config.flags.command_line import read_request
from megatron.parallel.boxes import Box
from megatron.parallel.placement import Shard
from megatron.training.job import prepare
from tests.harness import LLAMA, assert_same_tensors, command, layout, train, train_once

RUN = "--train-iters 6 --lr-decay-style cosine --lr-warmup-iters 1 --eval-iters 1 --eval-interval 2"
SETTINGS = {
    "alone": "",
    "tp2": f"{layout(tp=2)} --make-vocab-size-divisible-by 128",
    "pp2": layout(pp=2),
    "dp2-zero0": f"{layout(dp=2)} --zero-stage 0",
    "dp4-zero1": f"{layout(dp=4)} --distributed-backend gloo",
    "zb-v-zero2": f"{layout(pp=2, dp=2)} --pipeline-schedule zb-v --zero-stage 2",
    "sequence-zero3": f"{layout(tp=2, dp=2)} --sequence-parallel --zero-stage 3",
}


def chain(folder):
    return f"--save {folder} --load {folder}"


def stream_of(*runs):
    return [
        (
            each.number,
            each.consumed_samples,
            each.learning_rate,
            each.loss_scale,
            repr(each.stats),
        )
        for run in runs
        for each in run.iterations
    ]


@pytest.mark.parametrize(
    "flags",
    [
        f"{layout(dp=2)} --micro-batch-size 2",
        f"{layout(2, 2, 2)} --bf16 --micro-batch-size 4",
        f"{layout(dp=2)} --zero-stage 3 --optimizer sgd --dataloader-type cyclic",
        "--fp16 --initial-loss-scale 2e6 --loss-scale-window 3",
    ],
    ids=["dp2", "3d-bf16", "zero3-sgd-cyclic", "fp16"],
)
def test_twelve_steps_equal_five_four_and_three_bit_for_bit(flags, tmp_path):
    """Pitfall: inexact resume. The training split is so small that the run crosses epochs."""
    run = f"{RUN} {flags} --train-iters 12 --split 5,50,45 --num-layers 2 --eval-interval 3"
    whole = train(run)
    parts = [train(run, chain(tmp_path), f"--exit-interval {stop}") for stop in (5, 9, 100)]
    assert [len(part.iterations) for part in parts] == [5, 4, 3]
    assert stream_of(*parts) == stream_of(whole)
    assert [each for part in parts for each in part.evaluations] == whole.evaluations
    assert_same_tensors(parts[-1].final, whole.final, rtol=0, atol=0)
    if "--fp16" in flags:
        assert 0 < sum(each.stats.overflowed for each in whole.iterations) < 12


def test_a_run_moves_through_every_setting_and_back(tmp_path):
    """Pitfall: wrong resharding. Each loads one other's checkpoint going, and one coming back."""
    route = [*SETTINGS, *reversed(list(SETTINGS)[:-1])]
    run = f"{RUN} --train-iters {len(route)} --eval-iters 0"
    expected, before = train(run), None
    for number, name in enumerate(route):
        part = train(run, SETTINGS[name], chain(tmp_path), "--exit-interval 1")
        if before:
            assert_same_tensors(part.initial, before.final, rtol=0, atol=0)
        assert part.losses == pytest.approx([expected.losses[number]], rel=1e-5)
        assert part.norms == pytest.approx([expected.norms[number]], rel=1e-4)
        before = part
    assert set(before.final) == {"weight", "exp_avg", "exp_avg_sq"}


def test_a_checkpoint_holds_each_real_element_once(tmp_path):
    run = train(
        "--train-iters 2", LLAMA, layout(2, 2, 2), f"--pad-vocab-size-to 256 --save {tmp_path}"
    )
    checkpoint = Checkpoint(tmp_path / "iter_0000002")
    shapes = {name: tensor.shape for name, tensor in checkpoint.manifest.tensors.items()}
    stored = {kind: {name: torch.zeros(shapes[name]) for name in shapes} for kind in run.final}
    checkpoint.fill(
        (kind, Shard(name, shape, Box.whole(shape), stored[kind][name]))
        for kind in stored
        for name, shape in shapes.items()
    )
    assert_same_tensors(stored, run.final, rtol=0, atol=0)
    assert stored["weight"]["head.words"].shape == (101, 32)


def test_another_batch_size_continues_the_stream_and_the_learning_rate(tmp_path):
    """Pitfall: layout-bound data position."""
    run = f"--train-samples 80 --lr-decay-style linear {chain(tmp_path)}"
    first = train(run, layout(dp=2), "--exit-interval 2")
    second = train(run, "--exit-interval 4")
    third = train(run, "--global-batch-size 12")
    records = first.iterations + second.iterations + third.iterations
    assert [each.consumed_samples for each in records] == [8, 16, 24, 32, 44, 56, 68, 80]
    rates = [1e-3 * (1 - each.consumed_samples / 80) for each in records]
    assert [each.learning_rate for each in records] == pytest.approx(rates)


def test_a_resume_inside_a_ramp_on_fewer_ranks_is_the_same_run(tmp_path):
    run = "--train-samples 60 --rampup-batch-size 2 2 24 --micro-batch-size 1 --lr-warmup-samples 9"
    first = train(run, chain(tmp_path), layout(dp=2), "--exit-interval 5")
    second, whole = train(run, chain(tmp_path)), train(run)
    assert [each.batch_size for each in whole.iterations] == [2, 2, 2, 2, 4, 4, 6, 6, 8, 8, 8, 8]
    assert first.losses + second.losses == pytest.approx(whole.losses, rel=1e-5)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    return folder, train(RUN, f"--save {folder} --exit-interval 3")


def test_new_optimizer_flags_are_used_and_announced(saved, capsys):
    """Pitfall: option silently ignored."""
    folder, before = saved
    changed = "--adam-beta1 0.5 --weight-decay 0.5 --lr 0.01 --override-lr-scheduler"
    flags = f"{RUN} --load {folder} --clip-grad 0 --exit-interval 1 --lr-decay-style constant"
    after = train(flags, changed, "--log-level warning")
    name = "blocks.1.mlp.up.weight"
    gradient, old = (
        after.first_gradients[name],
        {kind: of[name] for kind, of in before.final.items()},
    )
    mean = 0.5 * old["exp_avg"] + 0.5 * gradient
    square = 0.999 * old["exp_avg_sq"] + 0.001 * gradient**2
    step = (mean / (1 - 0.5**4)) / ((square / (1 - 0.999**4)).sqrt() + 1e-8)
    assert_same_tensors(after.final["weight"][name], old["weight"] * (1 - 0.005) - 0.01 * step)
    said = capsys.readouterr().out
    assert "--adam-beta1 0.9 -> 0.5" in said and "--weight-decay 0.01 -> 0.5" in said
    assert "The learning rate was 0.001 after" in said and "It is now 0.01 after" in said


def test_another_learning_rate_needs_a_decision(saved):
    flags = f"{RUN} --load {saved[0]} --lr 0.01"
    with pytest.raises(UserError, match="--override-lr-scheduler to follow the flags"):
        train(flags)
    assert train(flags, "--use-checkpoint-lr-scheduler").losses == train_once(RUN).losses[3:]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--num-layers 3", "--num-layers is 3, but .* trained with 4"),
        ("--apply-layernorm-1p", "--apply-layernorm-1p is True, but .* trained with False"),
        ("--squared-relu", "--squared-relu is True, but .* trained with False"),
        ("--num-attention-heads 2", "--num-attention-heads is 2"),
        ("--position-embedding-type rotary", "--position-embedding-type is rotary"),
        ("--vocab-size 102", "another tokenizer"),
        ("--seed 7", "--seed is 7"),
        ("--optimizer sgd", "Add --no-load-optim"),
    ],
)
def test_what_cannot_continue_is_refused(saved, flags, message):
    with pytest.raises(UserError, match=message):
        train(RUN, f"--load {saved[0]}", flags)


@pytest.mark.parametrize("mode", ["", "--finetune", "--eval-only"])
def test_a_model_flag_that_changes_no_shape_is_announced_on_every_path(saved, mode, capsys):
    train(RUN, f"--load {saved[0]} {mode} --norm-epsilon 0.1 --init-method-std 1 --log-level info")
    assert "in force: --layernorm-epsilon 1e-05 -> 0.1\n" in capsys.readouterr().out


def test_finetune_takes_only_the_weights(saved):
    run = train(RUN, f"--load {saved[0]} --finetune --seed 7")
    assert_same_tensors(run.initial["weight"], saved[1].final["weight"], rtol=0, atol=0)
    assert not any(moment.any() for moment in run.initial["exp_avg"].values())
    assert (run.iterations[0].number, run.iterations[0].consumed_samples) == (1, 8)


def test_loaded_weights_survive_the_first_updates_in_bf16(saved):
    """Pitfall: inexact resume, where random master weights came back."""
    run = train(f"--train-iters 2 --load {saved[0]} --finetune --bf16 --lr 0", layout(dp=2))
    assert_same_tensors(run.final["weight"], saved[1].final["weight"], rtol=0, atol=0)


def test_a_checkpoint_without_moments_needs_no_load_optim(tmp_path):
    train(RUN, chain(tmp_path), "--no-save-optim --exit-interval 2")
    tensors = Checkpoint(tmp_path / "iter_0000002").manifest.tensors.values()
    assert {kind for tensor in tensors for kind in tensor.kinds} == {"weight"}
    main(["samples", *command(RUN, chain(tmp_path), "--iteration 1")])
    with pytest.raises(UserError, match="Add --no-load-optim"):
        train(RUN, chain(tmp_path))
    run = train(RUN, chain(tmp_path), "--no-load-optim")
    assert (run.iterations[0].number, run.iterations[0].learning_rate) == (3, 1e-3)


@pytest.mark.parametrize(
    "flags", ["", f"{layout(pp=2, dp=2)} --zero-stage 3"], ids=["alone", "zero3"]
)
def test_evaluation_alone_gives_the_loss_that_training_ended_with(flags, tmp_path):
    trained = train(RUN, f"--save {tmp_path}")
    run = train(RUN, flags, f"--load {tmp_path}/iter_0000006 --eval-only true")
    assert not run.iterations and set(run.final) == {"weight"}
    assert [each.name for each in run.evaluations] == ["valid", "test"]
    assert run.evaluations[-1].loss == pytest.approx(trained.evaluations[-1].loss, rel=1e-5)


def test_resuming_a_finished_run_writes_nothing(tmp_path):
    train(RUN, chain(tmp_path))
    written = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    assert not train(RUN, chain(tmp_path)).iterations
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == written


def test_a_finished_run_repeats_its_last_evaluations(tmp_path):
    first, again = (train(RUN, chain(tmp_path)) for _ in range(2))
    assert again.evaluations == first.evaluations[-2:]


@pytest.mark.parametrize(("first", "form"), [("", "gelu_erf"), ("--openai-gelu", "gelu_tanh")])
def test_gelu_without_biases_has_megatrons_form_unless_the_run_began_with_another(
    first, form, tmp_path
):
    flags = f"{RUN} --num-layers 1 --disable-bias-linear {chain(tmp_path)}"
    train(flags, first, "--exit-interval 1")
    assert prepare(read_request(command(flags), {})).config.model.nonlinearity == form
