"""Launches that do not add up fail promptly. Threads stand for the ranks."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron import UserError
from megatron.config.flags.command_line import read_request
from megatron.config.launch import Launch
from megatron.config.plural import name_ranks
from megatron.launch.local_ranks import launch
from megatron.launch.rank import run_rank
from megatron.launch.rendezvous import Rendezvous
from megatron.training.algorithm import Recipe
from megatron.training.job import prepare
from tests.cli.test_launchers import free_port
from tests.harness import command

SHORT = timedelta(seconds=1)


@pytest.mark.parametrize(
    ("others", "message"),
    [
        ([(2, 5)], "ranks 1, 3-4 of 5 did not arrive within 0:00:01"),
        ([(1, 8)], "rank 1 expects 8 ranks, but rank 0 expects 5"),
        ([(1, 5), (1, 5)], "two processes say that they are rank 1"),
    ],
)
def test_rank_0_names_what_is_wrong(others, message):
    address = "127.0.0.1", free_port()
    first = Rendezvous(Launch(0, 5, address=address), SHORT)
    with ThreadPoolExecutor() as threads:
        for rank, size in others:
            threads.submit(Rendezvous, Launch(rank, size, address=address), 10 * SHORT)
        with pytest.raises(UserError, match=message):
            first.await_arrivals()


def test_a_port_that_is_taken():
    with socket.create_server(("", 0), family=socket.AF_INET) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(UserError, match=f"cannot listen on port {port}: address already in"):
            Rendezvous(Launch(0, 2, address=("127.0.0.1", port)), SHORT)


def test_a_missing_rank_0_is_named():
    with pytest.raises(UserError, match=r"rank 0 did not answer rank 1 at 127\.0"):
        Rendezvous(Launch(1, 2, address=("127.0.0.1", free_port())), SHORT / 4)


def with_a_slow_index(request):
    """Rank 1 is ready 3 s after rank 0. Nothing else is left to take long on a busy machine."""
    folder, rank = request.config.checkpoint.save.parent, request.launch.rank

    def meet(name):
        (folder / f"{name}{rank}").touch()
        while not (folder / f"{name}{1 - rank}").exists():
            time.sleep(0.01)

    class Slow(Recipe):
        def open_data(self, *arguments):
            corpus = super().open_data(*arguments)
            meet("opened")
            time.sleep(3 * rank)
            return corpus

    def work(job, world):
        world.control.barrier()
        (folder / f"worked{rank}").touch()

    job = prepare(request, recipe=Slow())
    meet("prepared")
    run_rank(request, lambda damage: job, work)


def test_indexes_may_take_longer_than_the_time_out(tmp_path):
    flags = f"--train-iters 1 --nproc 2 --distributed-timeout-minutes 0.04 --save {tmp_path}/run"
    launch(read_request(command(flags), {}), with_a_slow_index)
    assert len(list(tmp_path.glob("worked*"))) == 2


@given(st.sets(st.integers(0, 22), min_size=1))
def test_named_ranks_read_back(ranks):
    runs = (run.split("-") for run in name_ranks(ranks).split(" ", 1)[1].split(", "))
    assert [n for run in runs for n in range(int(run[0]), int(run[-1]) + 1)] == sorted(ranks)
