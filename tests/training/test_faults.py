"""Ranks that hang, die, crash or dawdle are named, once."""

import os
import re
import signal
import sys
import threading
import time
from functools import partial

import pytest

from megatron import UserError
from megatron.checkpoint import slices
from megatron.config.errors import RankCrashed
from megatron.launch.watchdog import RankStatus, describe_hang
from megatron.parallel.ledger import Progress
from megatron.training import loop
from megatron.training.reports import Report
from tests.cli.test_launchers import free_port, run
from tests.harness import command, layout, on_ranks
from tests.training.soak import soak

RUN = "--train-iters 4 --eval-iters 1 --eval-interval 2"
PATIENCE = "--distributed-timeout-minutes 0.04"


def with_a_fault_in_the_eval_loader(job, world, fault, log):
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    sys.stderr = os.fdopen(2, "w", closefd=False)
    (log.parent / f"pid{world.rank}").write_text(str(os.getpid()))
    if world.rank == 1 and not job.launch.restarts:
        job.corpus.valid["valid"].read = lambda items: fault()
    loop.train(job, world)


def wait_for_a_dead_disk():
    threading.Event().wait()


def stop():
    os.kill(os.getpid(), signal.SIGSTOP)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "verdict", "frame"),
    [
        (wait_for_a_dead_disk, "Stuck: rank 1 in", "in wait_for_a_dead_disk"),
        (stop, "No answer from rank 1 in", "in combine|in wait"),
    ],
    ids=["blocked", "stopped"],
)
def test_the_watchdog_names_the_rank_and_its_phase(fault, verdict, frame, tmp_path):
    log = tmp_path / "log"
    work = partial(with_a_fault_in_the_eval_loader, fault=fault, log=log)
    with pytest.raises(UserError, match="the watchdog has ended the job"):
        on_ranks(work, RUN, layout(dp=4), PATIENCE)
    report = log.read_text()
    assert report.count("megatron: error") == 1 and re.search(frame, report)
    assert f"{verdict} evaluating valid at iteration 2" in report
    assert "ranks 0, 2-3: evaluating valid at iteration 2, waiting for another rank" in report
    assert fault is stop or re.search(
        r"It never entered the exchange that is number \d+ in", report
    )
    for pid in tmp_path.glob("pid*"):
        with pytest.raises(ProcessLookupError):
            os.kill(int(pid.read_text()), 0)


def dawdling(job, world, seconds):
    trainer = loop.Trainer(job, world)
    if world.rank == 1:
        trainer.engine.layers[0].module.register_forward_hook(lambda *_: time.sleep(seconds))
    records = []

    class Recorder(Report):
        iteration = records.append

    trainer.run([Recorder()])
    return records


def test_a_long_step_that_makes_progress_is_no_hang():
    flags = "--train-iters 1 --global-batch-size 32 --distributed-timeout-minutes 0.025"
    (record,) = on_ranks(partial(dawdling, seconds=0.25), flags, layout(dp=2))[0]
    assert record.seconds > 60 * 0.025


@pytest.mark.parametrize("backend", ["nccl", "gloo"])
def test_a_slow_rank_shows_in_the_timers(backend):
    flags = f"--train-iters 2 {layout(dp=2)} --distributed-backend {backend}"
    last = on_ranks(partial(dawdling, seconds=0.3), flags)[0][-1]
    assert last.busy_seconds[0] < 0.3 and last.busy_seconds[1] > 0.6


def crashing(job, world):
    if world.rank == 1:
        raise ZeroDivisionError("planted")
    loop.train(job, world)


def test_a_crash_is_told_once():
    with pytest.raises(RankCrashed, match=r"(?s)^rank 1 failed:.*ZeroDivisionError: planted$"):
        on_ranks(crashing, RUN, layout(dp=4))


SCRIPT = """
import os, signal, sys, megatron

def fail_once(model):
    from megatron.training.loop import Trainer
    validate = Trainer._validate
    def failing(self):
        if (os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]) == ("1", "0"):
            self.saves.finish()
            raise ZeroDivisionError("planted")
        validate(self)
    Trainer._validate = failing
    return model

megatron.pretrain(sys.argv[1:], customize=fail_once)
"""


@pytest.mark.slow
def test_under_torchrun_a_crash_gives_one_traceback_and_a_restart_resumes(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    launcher = (
        f"torch.distributed.run --nproc-per-node 2 --max-restarts 1 --master-port {free_port()}"
    )
    flags = command(RUN, f"--save {tmp_path}/run --save-interval 1 --log-level info")
    done = run([sys.executable, "-m", *launcher.split(), tmp_path / "train.py", *flags])
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("Traceback") == done.stderr.count("ZeroDivisionError: planted") == 1
    assert f"Resuming from {tmp_path}/run/iter_0000001" in done.stdout


def test_a_mistake_is_not_restarted(capsys):
    with pytest.raises(UserError, match="nowhere"):
        on_ranks(loop.train, RUN, layout(dp=2), "--max-restarts 3 --data-path nowhere")
    assert "Restart" not in capsys.readouterr().err


def test_a_run_that_is_killed_again_and_again_ends_bit_equal(tmp_path, capsys):
    assert len(soak(tmp_path, kills=3)) == 3
    assert capsys.readouterr().err.count("was killed by SIGKILL") == 3


def test_a_slow_save_that_makes_progress_is_no_hang(tmp_path, monkeypatch):
    checksum = slices.checksum
    monkeypatch.setattr(slices, "checksum", lambda values: time.sleep(0.05) or checksum(values))
    flags = f"--train-iters 1 --save {tmp_path} --no-save-optim --distributed-timeout-minutes 0.03"
    on_ranks(loop.train, flags)
    assert (tmp_path / "iter_0000001").exists()


def test_where_no_rank_seems_to_wait_the_odd_one_is_named():
    """As under NCCL, where a host waits in whatever call next needs its GPU."""
    statuses = {
        n: RankStatus(False, 7, "a step", "backward" if n == 5 else "tolist", "", Progress({}))
        for n in range(8)
    }
    assert "Stuck: rank 5 in a step" in describe_hang(statuses, set(), 10)
