"""Python values over the tree, and the limit on open files."""

import os
import queue
import resource
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron import UserError
from megatron.config.launch import Launch
from megatron.launch.open_files import allow_open_files
from megatron.parallel.group import Group
from megatron.parallel.tree import Tree


def on_threads(size, work):
    """What `work(group)` returns on each rank, and the pairs that talked. Queues stand for Gloo."""
    wires = {(a, b): queue.SimpleQueue() for a in range(size) for b in range(size)}
    used = set()

    def send(tree, message, peer):
        used.add((tree.rank, peer))
        wires[tree.rank, peer].put(message)

    def receive(tree, peer):
        return wires[peer, tree.rank].get(timeout=30)

    with mock.patch.multiple(Tree, _send=send, _receive=receive), ThreadPoolExecutor(size) as pool:
        return list(pool.map(work, [Group(n, size, object()) for n in range(size)])), used


@settings(max_examples=15)
@given(st.lists(st.text(max_size=3), min_size=1, max_size=40))
def test_values_arrive_and_a_rank_has_at_most_five_peers(values):
    def work(group):
        own = values[group.rank]
        total = group.combine(len(own), int.__add__)
        return group.exchange(own), group.gather(own), group.broadcast(own), total

    results, used = on_threads(len(values), work)
    for rank, result in enumerate(results):
        assert result == (values, [] if rank else values, values[0], len("".join(values)))
        assert sum(sender == rank for sender, _ in used) <= 5


def test_all_ranks_raise_the_failure_of_the_lowest():
    def work(group):
        with pytest.raises(UserError) as caught, group.together():
            if group.rank in (4, 5, 22):
                raise UserError(f"rank {group.rank}")
        return str(caught.value)

    assert on_threads(23, work)[0] == ["rank 4"] * 23


@pytest.mark.skipif(sys.platform != "linux", reason="reads another process's limits")
def test_the_soft_limit_is_raised_here_and_in_a_launcher_that_holds_the_store(monkeypatch):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard - 1, hard))
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as launcher:
        monkeypatch.setattr(os, "getppid", lambda: launcher.pid)
        allow_open_files(Launch(0, 2, address=("127.0.0.1", 1)))
        for pid in 0, launcher.pid:
            assert resource.prlimit(pid, resource.RLIMIT_NOFILE) == (hard, hard)


def test_a_hard_limit_too_low_for_the_store_is_named_by_rank_0(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (1024, 4096))
    monkeypatch.setattr(resource, "setrlimit", lambda *_: None)
    allow_open_files(Launch(1, 4096, address=("127.0.0.1", 1)))
    allow_open_files(Launch(0, 512, address=("127.0.0.1", 1)))
    with pytest.raises(UserError, match=r"need 8,320 open files .*\(ulimit -Hn\) is 4,096\. Have"):
        allow_open_files(Launch(0, 4096, address=("127.0.0.1", 1)))
