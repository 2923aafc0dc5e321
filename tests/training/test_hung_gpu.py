"""The watchdog's verdict when every host runs ahead, with stand-ins for CUDA's events."""

import _thread
import math
import random
import threading
from pathlib import Path

import pytest
import torch

from megatron.config.launch import Launch
from megatron.config.topology import Topology
from megatron.launch.watchdog import RankStatus, Watchdog, describe_hang
from megatron.parallel import ledger
from megatron.parallel.heartbeat import Heartbeat
from megatron.parallel.ledger import Ledger, find_laggards
from megatron.training.meters import Stopwatch


class Stream:
    """It passes so many events, and then hangs."""

    def __init__(self, passes):
        self.passes, self.recorded = passes, 0


class Event:
    def record(self, stream):
        stream.recorded += 1
        self.is_passed = stream.recorded <= stream.passes

    def query(self):
        return self.is_passed


@pytest.fixture(autouse=True)
def events(monkeypatch):
    monkeypatch.setattr(torch.cuda, "Event", Event)


def progress_after_a_hang(messages, size, culprit, reached):
    """All hosts post everything. A GPU stops in the first message that another never enters."""
    entered, stopped = [0] * size, set()
    for ranks in messages:
        if culprit in ranks and entered[culprit] == reached:
            stopped.add(culprit)
        for rank in set(ranks) - stopped:
            entered[rank] += 1
        if stopped & set(ranks):
            stopped |= set(ranks)
    progress = {}
    for rank in range(size):
        own, stream = Ledger(), Stream(entered[rank])
        for ranks in messages:
            if rank in ranks:
                own.channel(f"group {ranks}", stream).post("all-gather")
        progress[rank] = own.progress()
    return progress


@pytest.mark.parametrize("seed", range(20))
def test_a_hung_gpu_is_named_and_not_the_ranks_that_it_holds_up(seed):
    rng, topology = random.Random(seed), Topology(pp=2, dp=3, tp=2)
    groups = [ranks for axis in ("pp", "dp", "tp") for ranks in topology.groups(axis)]
    messages = [*rng.choices(groups, k=100), list(range(12))]
    culprit = rng.randrange(12)
    own = [ranks for ranks in messages if culprit in ranks]
    reached = rng.randrange(len(own))
    number = own[: reached + 1].count(own[reached])
    assert find_laggards(progress_after_a_hang(messages, 12, culprit, reached)) == {
        culprit: f"the all-gather that is number {number} in group {own[reached]}"
    }


def test_the_verdict_names_the_message_even_after_the_events_were_reused(monkeypatch):
    monkeypatch.setattr(ledger, "_REMEMBERED", 8)
    progress = progress_after_a_hang([[0, 1, 2]] * 30, 3, culprit=1, reached=25)
    statuses = {n: RankStatus(False, 7, "a step", "tolist", "", progress[n]) for n in range(3)}
    assert (
        "Stuck: rank 1 in a step. Its GPU never entered the all-gather that is number 26 in "
        "group [0, 1, 2]."
    ) in describe_hang(statuses, set(), 10)


def test_a_thread_that_threading_does_not_list_has_its_stack_shown():
    started, done = threading.Event(), threading.Event()

    def backward_pass():
        started.set()
        done.wait()

    _thread.start_new_thread(backward_pass, ())
    started.wait()
    stacks = Watchdog(Heartbeat(), Launch(), None, 1, Path())._status().stacks
    done.set()
    assert "in backward_pass" in stacks and "Thread MainThread" in stacks


def test_busy_time_on_a_gpu_is_known_only_in_the_steps_that_time_its_stalls():
    heartbeat, known = Heartbeat(), []
    heartbeat.waits_on_gpu, stopwatch = True, Stopwatch(heartbeat)
    for iteration in range(1, 42):
        with stopwatch.timing("forward-backward", iteration):
            pass
        known += [] if math.isnan(stopwatch.lap().busy_seconds) else [iteration]
    assert known == [19, 39]
