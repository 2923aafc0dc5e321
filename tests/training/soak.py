"""Kills a rank at random moments, again and again. `make test-soak` runs the long form."""

import json
import os
import random
import signal
import sys
import tempfile
import threading
import time
from functools import partial
from pathlib import Path

from megatron.checkpoint.load import Checkpoint
from megatron.training import loop
from tests.harness import layout, on_ranks, train

RUN = f"{layout(pp=2, dp=2)} --zero-stage 1 --eval-iters 1 --eval-interval 3"
_PHASES_IN_FOUR_ITERATIONS = 24


def doomed(job, world, kills, log):
    chance = random.Random(job.launch.restarts)
    victim, phases = (
        chance.randrange(job.topology.size),
        chance.randrange(_PHASES_IN_FOUR_ITERATIONS),
    )

    def kill():
        while world.heartbeat.phases < phases and not finished.is_set():
            time.sleep(0.001)
        time.sleep(chance.uniform(0, 0.05))
        with log.open("a") as file:
            print(any(job.config.checkpoint.save.glob("*.partial")), file=file)
        os.kill(os.getpid(), signal.SIGKILL)

    finished, killer = threading.Event(), threading.Thread(target=kill)
    if is_doomed := world.rank == victim and job.launch.restarts < kills:
        killer.start()
    loop.train(job, world)
    finished.set()
    if is_doomed:
        killer.join()


def soak(folder, kills):
    """Returns for each kill whether it came during a save."""
    length = 2 * kills + 4
    run, log, metrics = f"{RUN} --train-iters {length}", folder / "kills", folder / "metrics"
    whole = train(run, f"--save {folder}/whole")
    flags = f"--save {folder}/run --save-interval 1 --keep-last 2 --metrics-file {metrics}"
    on_ranks(partial(doomed, kills=kills, log=log), run, flags, f"--max-restarts {kills}")

    assert [json.loads(row)["loss"] for row in metrics.read_text().splitlines()] == whole.losses
    ours, expected = (Checkpoint(folder / name / f"iter_{length:07d}") for name in ("run", "whole"))
    assert [f.read_bytes() for f in ours.files] == [f.read_bytes() for f in expected.files]
    return [word == "True" for word in log.read_text().split()]


if __name__ == "__main__":
    from tests.training.soak import soak  # so that the ranks can import what they are sent

    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        during_saves = soak(Path(scratch), int(sys.argv[1]))
    print(f"Bit-equal after {len(during_saves)} kills, {sum(during_saves)} of them during a save.")
