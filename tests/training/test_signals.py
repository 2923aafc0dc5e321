"""A signal or SLURM's clock ends a run with one checkpoint, and the next job misses nothing."""

import json
import os
import signal
import subprocess
import sys
import time
from functools import partial

import pytest

from megatron.training import loop, stop_vote
from megatron.training.loop import Trainer
from tests.cli.test_launchers import SCRIPT, free_port, heed_signals
from tests.harness import assert_same_tensors, command, layout, on_ranks, record, train, train_once

RUN = "--train-iters 6 --eval-interval 2 --eval-iters 3 --num-layers 2 --global-batch-size 4"
TWO = f"{RUN} {layout(pp=2)}"


def signalled(job, world, phase, target, number):
    def enter(name, enter=world.heartbeat.enter):
        enter(name)
        if name == phase and world.rank == 1:
            os.kill(target or os.getpid(), number)
            time.sleep(0.5 if target else 0)  # for the parent to pass it on

    world.heartbeat.enter = enter
    return record(job, world)


@pytest.mark.parametrize(
    ("phase", "to_parent", "number", "stop", "validated"),
    [
        ("building the model", False, signal.SIGTERM, 0, []),
        ("forward-backward of iteration 3", False, signal.SIGUSR1, 3, [2]),
        ("forward-backward of iteration 4", True, signal.SIGTERM, 4, [2]),
        ("evaluating valid at iteration 2", False, signal.SIGTERM, 2, []),
        ("saving iteration 3", True, signal.SIGUSR1, 4, [2]),
        ("evaluating test at iteration 6", False, signal.SIGTERM, 6, [2, 4, 6, 6]),
    ],
)
def test_all_ranks_save_at_one_step(phase, to_parent, number, stop, validated, tmp_path):
    flags = TWO, f"--save {tmp_path} --load {tmp_path} --save-interval 3"
    work = partial(signalled, phase=phase, target=to_parent and os.getpid(), number=number)
    first = on_ranks(work, *flags)[-1]
    assert (len(first.iterations), [each.iteration for each in first.evaluations]) == (
        stop,
        validated,
    )
    assert (tmp_path / "interrupted").exists()

    second, whole = train(*flags), train_once(TWO)
    assert first.losses + second.losses == whole.losses
    assert_same_tensors(second.final, whole.final, rtol=0, atol=0)
    assert second.evaluations[-1] == whole.evaluations[-1]
    assert all(each in whole.evaluations for each in second.evaluations) or stop == 6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher", "flags", "number"),
    [
        ("", "--nproc 2", signal.SIGUSR1),
        ("", "--nproc 2", signal.SIGINT),
        ("", "--nproc 2", signal.SIGHUP),
        ("-m torch.distributed.run --nproc-per-node 2 --master-port PORT", "", signal.SIGTERM),
    ],
    ids=["USR1", "Ctrl-C", "hang-up", "torchrun"],
)
def test_a_signal_to_the_whole_group(launcher, flags, number, tmp_path):
    metrics = tmp_path / "metrics"
    flags = (
        f"--train-iters 99999 --log-interval 1 --save {tmp_path} --metrics-file {metrics} {flags}"
    )
    words = [*launcher.replace("PORT", str(free_port())).split(), SCRIPT, *command(flags)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, *words], start_new_session=True, preexec_fn=heed_signals, **pipes
    ) as job:
        assert job.stdout.readline().startswith(" iteration")
        os.killpg(job.pid, number)
        _, errors = job.communicate(timeout=60)
    assert job.returncode == 0 or launcher, errors  # torchrun reports the signal as its own end
    last = json.loads(metrics.read_text().splitlines()[-1])["iteration"]
    assert [path.name for path in tmp_path.glob("iter_*")] == [f"iter_{last:07d}"]


def test_a_run_that_ends_leaves_no_handler_and_asks_for_no_other_job(tmp_path):
    (tmp_path / "interrupted").touch()
    before = signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)
    on_ranks(loop.train, f"--train-iters 1 --save {tmp_path}")
    assert not (tmp_path / "interrupted").exists()
    assert (signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)) == before


class Clock:
    """Each step takes 100 seconds, and each batch of validation 60."""

    def __init__(self):
        self.now = 0

    def time(self):
        return self.now

    def work(self, job, world):
        def passing(seconds, function):
            return lambda *given: (setattr(self, "now", self.now + seconds), function(*given))[1]

        trainer = Trainer(job, world)
        note_step, call = trainer._stop_vote.note_step, trainer._has_time
        trainer._stop_vote.note_step = passing(100, lambda _: note_step(100))
        trainer._has_time = passing(60, call)
        trainer.run()
        return trainer.counters.iteration


@pytest.mark.parametrize(
    ("flags", "stop", "now"), [("", 8, 800), ("--eval-interval 2 --eval-iters 500", 2, 800)]
)
def test_it_stops_ahead_of_slurms_end_by_its_own_times(flags, stop, now, tmp_path, monkeypatch):
    clock = Clock()
    monkeypatch.setattr(stop_vote, "time", clock)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_JOB_END_TIME", "1000")
    assert on_ranks(clock.work, f"--train-iters 50 --save {tmp_path} {flags}") == [stop]
    assert clock.now == now
    assert {"interrupted", f"iter_{stop:07d}"} <= {path.name for path in tmp_path.iterdir()}
