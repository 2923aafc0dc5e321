"""The lines that monitors of Megatron's logs look for. Its format strings are the reference."""

import re
import signal
import time

import pytest

import megatron
from megatron.checkpoint import saver
from megatron.training.reports.log_lines import LogLines
from megatron.training.reports.milestones import Milestones
from tests.harness import command


@pytest.fixture
def pretrain(capfd, tmp_path):
    def lines(*flags):
        megatron.pretrain(command(f"--train-iters 4 --save {tmp_path} --num-layers 1", *flags))
        stamp = r"datetime: \d{4}-\d\d-\d\d \d\d:\d\d:\d\d $"
        return [re.sub(stamp, "TIME", line) for line in capfd.readouterr().out.splitlines()]

    return lines


def test_a_chain_of_two_jobs(pretrain, tmp_path):
    flags = f"--load {tmp_path} --exit-interval 3 --skip-train-iteration-range 2-2 4-7"
    assert pretrain(flags) == [
        "    will not load any checkpoints and will start from random",
        "Skipped iterations 2 to 2 due to --skip-train-iteration-range flag.",
        f"saving checkpoint at iteration       3 to {tmp_path}",
        f"  successfully saved checkpoint at iteration       3 to {tmp_path}",
        "[exiting program at iteration 3] TIME",
    ]
    assert pretrain(flags) == [
        f" loading checkpoint from {tmp_path} at iteration 3",
        f"  successfully loaded checkpoint from {tmp_path} at iteration 3",
        "Skipped iterations 4 to 7 due to --skip-train-iteration-range flag.",
        f"saving checkpoint at iteration       4 to {tmp_path}",
        f"  successfully saved checkpoint at iteration       4 to {tmp_path}",
    ]


def test_a_run_in_the_order_of_megatron_lm_has_its_wording_in_every_job(pretrain, tmp_path):
    for iteration, flags in (1, "--sample-order core"), (2, f"--load {tmp_path}"):
        line = f"  successfully saved checkpoint from iteration {iteration:7d} to {tmp_path}"
        assert line in pretrain(flags, "--exit-interval 1")


def test_the_kill_switch_and_the_duration(pretrain, tmp_path):
    switch = pretrain(f"--kill-switch-path {tmp_path}")
    assert switch == [f"[Detected kill switch at {tmp_path}. Exiting] TIME"]
    line = pretrain("--exit-duration-in-mins 1e-9")[-1]
    assert re.fullmatch(r"\[exiting program after \d+\.\d+ minutes\] TIME", line)


@pytest.mark.parametrize(
    ("number", "event"),
    [
        (signal.SIGTERM, "after receiving SIGTERM."),
        (signal.SIGUSR1, "at iteration 2: a signal asked for it"),
    ],
)
def test_only_sigterm_is_called_so(pretrain, monkeypatch, number, event):
    monkeypatch.setattr(LogLines, "iteration", lambda *_: signal.raise_signal(number))
    monkeypatch.setattr("atexit.register", lambda *_: None)
    assert pretrain()[-1] == f"[exiting program {event}] TIME"


def test_an_asynchronous_save_succeeds_only_once_it_is_there(pretrain, tmp_path, monkeypatch):
    save, seen = saver.save_checkpoint, []
    monkeypatch.setattr(saver, "save_checkpoint", lambda *a: time.sleep(0.2) or save(*a))
    monkeypatch.setattr(
        Milestones, "saved", lambda _, n: seen.append((n, (tmp_path / f"iter_{n:07d}").is_dir()))
    )
    pretrain("--save-interval 2")
    assert seen == [(2, True), (4, True)]


def test_a_failed_save_does_not_succeed(pretrain, monkeypatch, capfd):
    def fail(*_):
        raise megatron.UserError("the disk is full")

    monkeypatch.setattr(saver, "save_checkpoint", fail)
    monkeypatch.setattr(saver, "_PAUSES", [0])
    with pytest.raises(megatron.UserError, match="the disk is full"):
        pretrain("--save-interval 2")
    assert "successfully" not in capfd.readouterr().out
