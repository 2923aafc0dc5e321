"""A run that resumes with another --seq-length is still the same run."""

import json
import shutil

import pytest

from megatron import UserError
from megatron.cli import main
from megatron.config.flags.command_line import read_request
from megatron.training.job import prepare
from megatron.training.replay import Replay
from tests.harness import assert_same_tensors, command, layout, train

RUN = """
    --num-layers 1 --position-embedding-type rope --max-position-embeddings 64
    --lr-decay-style linear --micro-batch-size 1
"""
LONG = "--seq-length 64 --global-batch-size 2"


def chain(folder):
    return f"--save {folder} --load {folder}"


def request(*flags):
    return read_request(command(RUN, *flags), {})


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Four of ten iterations, of 8 samples of 16 tokens."""
    folder = tmp_path_factory.mktemp("saved")
    return folder, train(RUN, f"--train-iters 10 --save {folder} --exit-interval 4")


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved[0], tmp_path / "run")


def test_the_run_keeps_its_state_and_resumes_again_under_any_layout(saved, folder):
    run = f"{RUN} --train-iters 10 {LONG} --exit-interval 7"
    whole = train(run, f"--load {folder}")
    assert_same_tensors(whole.initial, saved[1].final, rtol=0, atol=0)
    assert [each.consumed_samples for each in whole.iterations] == [34, 36, 38]
    first = train(run, chain(folder), "--exit-interval 5")
    second = train(run, chain(folder), layout(dp=2))
    assert first.losses + second.losses == pytest.approx(whole.losses, rel=1e-5)
    rates = [each.learning_rate for each in first.iterations + second.iterations]
    assert rates == pytest.approx([5e-4, 4e-4, 3e-4])


@pytest.mark.parametrize(
    ("length", "stage", "shares_done"),
    [
        ("--train-iters 10", "--seq-length 48", [0.5, 0.6, 0.7, 0.8, 0.9, 1]),
        ("--train-iters 10", "--seq-length 8 --global-batch-size 7", [0.5, 0.6, 0.7, 0.8, 0.9, 1]),
        ("--train-tokens 1280", "--seq-length 48 --global-batch-size 4", [0.55, 0.7, 0.85, 1]),
        ("--train-samples 80", "--seq-length 48 --global-batch-size 12", [0.55, 0.7, 0.85, 1]),
        ("--train-iters 7 --lr-decay-tokens 1280", "--seq-length 32", [0.6, 0.8, 1]),
    ],
)
def test_a_schedule_goes_on_in_the_unit_of_its_flags(saved, length, stage, shares_done):
    job = prepare(request(f"--load {saved[0]}", length, stage))
    numbers = range(5, job.batch_schedule.last_iteration + 1)
    rates = [job.learning_rate(job.batch_schedule.paced(number)) for number in numbers]
    assert rates == pytest.approx([1e-3 * (1 - share) for share in shares_done], abs=1e-12)


def test_a_new_schedule_counts_both_lengths(saved):
    flags = f"--load {saved[0]} {LONG} --override-lr-scheduler --lr-decay-style WSD"
    for length in "--train-iters 12", "--train-tokens 1536", "--train-samples 48":
        job = prepare(request(flags, length, "--lr-wsd-decay-samples 4"))
        schedule, rate = job.batch_schedule, job.learning_rate
        assert schedule.last_iteration == 12
        assert (rate.decay_start, rate.decay_end) == (schedule.paced(10), schedule.paced(12))


def test_logs_and_tools_follow_two_changes(folder, tmp_path, capsys):
    run, metrics = f"--train-iters 10 {chain(folder)}", tmp_path / "metrics.jsonl"
    before = Replay.open(request(run)).batch(3)
    logs = f"--metrics-file {metrics} --log-interval 1 --exit-interval 1"
    for length in 32, 8:
        main(["pretrain", *command(RUN, run, logs, f"--seq-length {length}")])
    rows = [json.loads(row) for row in metrics.read_text().splitlines()]
    assert [row["consumed_tokens"] for row in rows] == [768, 832]
    assert "consumed tokens:          832 |" in capsys.readouterr().out

    replay = Replay.open(request(run, "--seq-length 8"))
    assert (replay.batch(3) == before).all()
    assert [replay.batch(number).shape for number in (5, 6)] == [(8, 33), (8, 9)]
    main(["inspect", str(folder)])
    assert "16 tokens, then 32 from iteration 5, 8 from iteration 6" in capsys.readouterr().out


def test_a_plan_counts_from_the_change(saved, capsys):
    def plan(*flags):
        main(["plan", *command(RUN, "--train-tokens 1280 --seq-length 32 --json", *flags)])
        return json.loads(capsys.readouterr().out)

    fresh, resumed = plan(), plan(f"--load {saved[0]}")
    assert (fresh["train_iters"], resumed["train_iters"]) == (5, 7)
    assert resumed["estimated_days"] == pytest.approx(fresh["estimated_days"] * 3 / 5)
    assert resumed["first_learning_rates"][3:] == pytest.approx([6e-4, 4e-4, 2e-4, 0])


def test_mock_data_is_replayed_at_the_length_that_it_had(tmp_path):
    run = f"--train-iters 2 --mock-data {chain(tmp_path)}"
    train(RUN, run, "--exit-interval 1")
    replay = Replay.open(request(run, LONG))
    assert [replay.batch(number).shape for number in (1, 2)] == [(8, 17), (2, 65)]


@pytest.mark.parametrize("start", ["--load", "--finetune --load", "--pretrained-checkpoint"])
def test_a_new_rotary_scaling_is_announced_with_its_factor(saved, start):
    yarn = "--position-embedding-type yarn --rotary-scaling-factor 4"
    yarn += " --yarn-original-max-position-embeddings 16"
    said = " ".join(prepare(request(f"--train-iters 10 {start} {saved[0]}", LONG, yarn)).notices)
    assert "-> yarn" in said and "--rotary-scaling-factor 1.0 -> 4.0" in said


def test_absolute_positions_cannot_grow(tmp_path):
    run = f"--num-layers 1 --train-iters 2 {chain(tmp_path)}"
    train(run, "--exit-interval 1")
    with pytest.raises(UserError, match="table of absolute positions cannot grow"):
        train(run, "--seq-length 32")
    for start in run, f"--num-layers 1 --train-iters 2 --pretrained-checkpoint {tmp_path}":
        with pytest.raises(UserError, match=r"learned 16 absolute positions.* cannot grow to 32"):
            train(start, "--seq-length 32 --max-position-embeddings 32")
    assert train(run, "--seq-length 8").iterations[0].number == 2
