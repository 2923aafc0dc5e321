"""No log ends a run, and a terminal that closes leaves a checkpoint."""

import json
import os
import pty
import resource
import signal
import subprocess
import sys
from functools import partial

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import megatron
from megatron.launch import signals
from megatron.training import loop
from megatron.training.log_files import LogFile, refuse_other_contents
from tests.cli.test_launchers import heed_signals
from tests.data.helpers import refusal
from tests.harness import ROOT, command, on_ranks, train_once

SCRIPT = sys.executable, ROOT / "pretrain_gpt.py"


def with_full_disk(job, world, iterations):
    """No file can grow in those iterations."""
    limits, enter = resource.getrlimit(resource.RLIMIT_FSIZE), world.heartbeat.enter

    def entering(phase):
        is_full = any(phase.endswith(f"of iteration {number}") for number in iterations)
        resource.setrlimit(resource.RLIMIT_FSIZE, (400, limits[1]) if is_full else limits)
        enter(phase)

    world.heartbeat.enter = entering
    try:
        loop.train(job, world)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_full_disk_costs_only_the_records_of_that_time(tmp_path, capsys):
    logs = f"--metrics-file {tmp_path}/m --tensorboard-dir {tmp_path} --profile {tmp_path}"
    on_ranks(partial(with_full_disk, iterations=[2, 3]), "--train-iters 4", logs)
    rows = [json.loads(row) for row in (tmp_path / "m").read_text().splitlines()]
    losses = train_once("--train-iters 4").losses
    assert [(row["iteration"], row["loss"]) for row in rows] == [(1, losses[0]), (4, losses[3])]
    points = EventAccumulator(str(tmp_path)).Reload().Scalars("lm-loss-training/lm loss")
    assert [point.step for point in points] == [1, 4]
    assert capsys.readouterr().out.count("Cannot write") == 3


def test_a_path_that_can_never_be_written_is_refused_at_the_start(tmp_path):
    with pytest.raises(IsADirectoryError):
        LogFile(tmp_path)


@pytest.mark.parametrize(
    "head",
    [b"", b"\0\r\n", b'{"ite', b'{"iteration": 1, "a', b'\xef\xbb\xbf{"iteration": 1, "a": 2}\r\n'],
)
def test_a_log_goes_on_after_its_own_rows_and_after_nothing_else(head, tmp_path):
    path = tmp_path / "log"
    path.write_bytes(head)
    refuse_other_contents(path, "--log", "a")
    for other in b"text", b'{"iteration": 1, "b": 2}':
        path.write_bytes(other + head)
        with pytest.raises(megatron.UserError, match="holds something else"):
            refuse_other_contents(path, "--log", "a")


def test_a_log_may_share_a_file_with_the_standard_output(tmp_path):
    path = tmp_path / "out"
    path.write_text("The job has started.\n")
    script = [sys.executable, ROOT / "pretrain_gpt.py"]
    with path.open("a") as out:
        flags = command(f"--train-iters 1 --metrics-file {path}")
        subprocess.run([*script, *flags], stdout=out, check=True)
    assert '{"iteration": 1,' in path.read_text()


def test_a_run_whose_output_cannot_be_written_ends_well(tmp_path):
    flags = f"--train-iters 2 --log-interval 1 --save {tmp_path} --metrics-file /dev/full"
    with open("/dev/full", "w") as full:  # noqa: PTH123
        done = subprocess.run([*SCRIPT, *command(flags)], stdout=full, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr.count(b"\n")) == (0, 1)
    assert (tmp_path / "iter_0000002").exists()


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_terminal_that_closes_leaves_a_checkpoint(tmp_path, ranks):
    flags = command(f"--train-iters 99999 --log-interval 1 --save {tmp_path} --nproc {ranks}")
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen(
        ["setsid", "--wait", "--ctty", *SCRIPT, *flags], preexec_fn=heed_signals, **streams
    ) as job:
        os.close(theirs)
        with os.fdopen(ours, "rb") as terminal:
            assert any(b"lm loss" in line for line in terminal)
    assert job.returncode == 0 and len(list(tmp_path.glob("iter_*/manifest.json"))) == 1


def test_nohup_keeps_its_meaning():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with signals.listening():
            signal.raise_signal(signal.SIGHUP)
            assert signals.heard() is None
    finally:
        signal.signal(signal.SIGHUP, before)


def test_a_run_says_when_it_will_keep_nothing(tmp_path, capsys):
    for flags, says in ("", True), (f"--save {tmp_path}", False):
        megatron.pretrain(command("--train-iters 1 --log-level warning", flags))
        assert ("There is no --save" in capsys.readouterr().out) == says


def test_an_earlier_trace_is_kept(tmp_path):
    (tmp_path / "rank_00000.json").write_text("earlier")
    megatron.pretrain(command(f"--train-iters 1 --profile {tmp_path}"))
    assert (tmp_path / "rank_00000.json").read_text() == "earlier"
    assert json.loads((tmp_path / "rank_00000.2.json").read_text())["traceEvents"]


def test_errors_and_notices_show_escape_codes_as_text(tmp_path, capsys):
    path = tmp_path / "ds_config.json"
    flags = command(f"--train-iters 1 --deepspeed --deepspeed_config {path} --log-level warning")
    path.write_text(json.dumps({"\x1b[2j\r\x9b": 1}))
    assert r"sets \x1b[2j\r\x9b," in refusal("pretrain", *flags)
    path.write_text(json.dumps({"wandb": {"\x1b[2j": 1}}))
    megatron.pretrain(flags)
    assert r"wandb.\x1b[2j" in capsys.readouterr().out
