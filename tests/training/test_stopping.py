"""Early exits save first and skip the final evaluation."""

import dataclasses
from functools import partial

import pytest

from megatron.training.loop import Trainer
from megatron.training.reports import Report
from tests.harness import layout, on_ranks, train

RUN = "--train-iters 6 --eval-iters 1"


def saved(folder):
    return sorted(int(path.name[5:]) for path in folder.glob("iter_*"))


def test_saves_at_the_interval_and_at_the_end(tmp_path):
    run = train(RUN, f"--save {tmp_path} --save-interval 4")
    assert (saved(tmp_path), len(run.evaluations)) == ([4, 6], 2)


def test_exit_interval(tmp_path):
    run = train(RUN, f"--save {tmp_path} --exit-interval 4")
    assert (saved(tmp_path), run.evaluations) == ([4], [])


def with_the_switch_seen_by_one_rank(job, world, switch):
    class Toucher(Report):
        def iteration(self, record):
            if record.number == 2 and world.rank == 0:
                switch.touch()

    if world.rank:
        run = dataclasses.replace(job.config.run, kill_switch_path=switch.with_name("elsewhere"))
        job = dataclasses.replace(job, config=dataclasses.replace(job.config, run=run))
    trainer = Trainer(job, world)
    trainer.run([Toucher()])
    return trainer.counters.iteration


def test_all_ranks_stop_together_at_the_kill_switch_and_do_not_start_again(tmp_path):
    switch = tmp_path / "stop"
    flags = RUN, layout(dp=2), f"--save {tmp_path} --load {tmp_path} --kill-switch-path {switch}"
    assert on_ranks(partial(with_the_switch_seen_by_one_rank, switch=switch), *flags) == [3, 3]
    assert (train(*flags).iterations, saved(tmp_path)) == ([], [3])


@pytest.mark.parametrize(("minutes", "iterations"), [(1e-9, 1), (60, 6)])
def test_timed_exit(tmp_path, minutes, iterations):
    train(RUN, f"--save {tmp_path} --exit-duration-in-mins {minutes}")
    assert saved(tmp_path) == [iterations]
