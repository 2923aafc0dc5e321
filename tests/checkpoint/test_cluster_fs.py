"""Jobs on several nodes, whose locks may be local and whose failed lookups are cached."""

import contextlib
import fcntl
import os
import shutil
import signal
import subprocess
import sys
import time
from functools import partial

import numpy as np
import pytest

from megatron import UserError
from megatron.checkpoint.choice import choose_checkpoint
from megatron.checkpoint.save import claimed, save_checkpoint
from megatron.config.run import CheckpointConfig
from megatron.data import lease, nodes
from megatron.data.cache import IndexCache
from megatron.data.files import lock
from megatron.data.outputs import publish_file, publish_folder
from megatron.data.tokenizer import NullTokenizer
from megatron.parallel.group import Group
from megatron.posttrain import tokenized
from megatron.posttrain.entry import STEPS
from megatron.training import loop
from megatron.training.job import prepare
from tests.cluster_fs import MOUNTS, be_node, cache_failed_lookups
from tests.harness import ROOT, layout, on_ranks
from tests.posttrain import rig

FIRST_JOB = """
import sys, types
from pathlib import Path
from megatron.data import lease
from tests.cluster_fs import be_node

guard, lease._RENEWAL = Path(sys.argv[1]), 0.02
be_node(types.SimpleNamespace(setattr=setattr), "a", sys.argv[2], Path(sys.argv[3]))
with lease.leased(guard):
    print(flush=True)
    input()
    lease.require_lease(guard)
"""


@pytest.fixture
def first_job(tmp_path):
    """Starts a process on node a, which holds `guard`."""

    def start(mount, guard=tmp_path / "run/.lock"):
        guard.parent.mkdir()
        words, pipe = [sys.executable, "-c", FIRST_JOB, guard, mount, tmp_path], subprocess.PIPE
        job = subprocess.Popen(words, cwd=ROOT, stdin=pipe, stdout=pipe, stderr=pipe, text=True)
        stack.enter_context(job)
        stack.callback(job.kill)
        assert job.stdout.readline() == "\n"
        return job

    with contextlib.ExitStack() as stack:
        yield start


@pytest.mark.parametrize("mount", MOUNTS)
def test_a_running_job_keeps_other_nodes_out_and_a_killed_one_does_not(
    mount, first_job, tmp_path, monkeypatch
):
    job = first_job(mount)
    with monkeypatch.context() as patch, pytest.raises(UserError, match="another job is saving"):
        be_node(patch, "b", mount, tmp_path)
        claimed(tmp_path / "run", Group()).__enter__()
    job.kill()
    job.wait()
    be_node(monkeypatch, "c", mount, tmp_path)
    monkeypatch.setattr(lease, "_TERM", 0.1)
    with claimed(tmp_path / "run", Group()):
        assert len(list(tmp_path.glob("run/*.lease"))) == 1
    assert not list(tmp_path.glob("run/*.lease"))


def test_a_requeue_on_the_same_node_does_not_wait(first_job, tmp_path, monkeypatch):
    job = first_job("localflock")
    job.kill()
    job.wait()
    be_node(monkeypatch, "a", "localflock", tmp_path)
    with lease.leased(tmp_path / "run/.lock", progress=partial(pytest.fail, "it waits")):
        assert len(list(tmp_path.glob("run/*.lease"))) == 1


def test_deleting_the_lock_lets_no_second_job_in_on_the_same_node(first_job, tmp_path, monkeypatch):
    first_job("gpfs")
    (tmp_path / "run/.lock").unlink()
    be_node(monkeypatch, "a", "gpfs", tmp_path)
    with pytest.raises(UserError, match="another job is saving"):
        claimed(tmp_path / "run", Group()).__enter__()


def test_a_requeue_waits_for_the_server_to_free_a_lost_nodes_lock(tmp_path, monkeypatch, capsys):
    (tmp_path / ".lock-lost-1.lease").touch()
    monkeypatch.setattr(lease, "_TERM", 0)
    monkeypatch.setattr(lease, "_RENEWAL", 0.01)
    with (tmp_path / ".lock").open("ab") as kept:
        assert lock(kept, wait=False)
        with lease.leased(tmp_path / ".lock", progress=kept.close):
            assert kept.closed
    assert "for the file server to free" in capsys.readouterr().err


def test_a_wait_for_the_lock_ends_when_its_holder_wakes(tmp_path, monkeypatch):
    (theirs := tmp_path / ".lock-slow-1.lease").touch()
    monkeypatch.setattr(lease, "_TERM", 0)
    monkeypatch.setattr(lease, "_RENEWAL", 0.01)
    with (tmp_path / ".lock").open("ab") as kept, pytest.raises(BlockingIOError):
        assert lock(kept, wait=False)
        lease.leased(tmp_path / ".lock", partial(theirs.write_text, "renewed")).__enter__()


def test_a_suspended_job_keeps_a_shared_lock_and_its_lease(first_job, tmp_path, monkeypatch):
    job = first_job("gpfs")
    job.send_signal(signal.SIGSTOP)
    os.waitpid(job.pid, os.WUNTRACED)
    monkeypatch.setattr(lease, "_TERM", 0)
    monkeypatch.setattr(lease, "_LOCK_RECOVERY", 0)
    with pytest.raises(UserError, match="delete that file"), lease.leased(tmp_path / "run/.lock"):
        pass
    job.send_signal(signal.SIGCONT)
    assert job.communicate("\n")[1] == ""


def test_a_frozen_job_that_lost_its_folder_stops(first_job, tmp_path, monkeypatch):
    job = first_job("localflock")
    job.send_signal(signal.SIGSTOP)
    os.waitpid(job.pid, os.WUNTRACED)
    be_node(monkeypatch, "b", "localflock", tmp_path)
    monkeypatch.setattr(lease, "_TERM", 0.1)
    with claimed(tmp_path / "run", Group()):
        job.send_signal(signal.SIGCONT)
        assert "another job took over" in job.communicate("\n")[1]


def test_a_job_without_its_lease_saves_and_removes_nothing(tmp_path):
    with claimed(tmp_path, Group()):
        (own,) = tmp_path.glob("*.lease")
        own.rename(own.with_suffix(".ended"))
        (theirs := tmp_path / "iter_0000001.partial").mkdir()
        with pytest.raises(UserError, match="another job took over"):
            save_checkpoint(tmp_path / "iter_0000001", [], {}, NullTokenizer(2), Group())
    assert list(tmp_path.glob("iter*")) == [theirs]


def test_an_export_that_was_taken_for_dead_leaves_its_successors_result(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "_TERM", 0)
    publish = partial(publish_folder, tmp_path / "out", overwrite=True, last="end", replaces=["w"])
    (tmp_path / "out").mkdir()
    be_node(monkeypatch, "a", "noflock", tmp_path)
    with pytest.raises(UserError, match="was not written"), publish() as draft:
        (draft / "w").write_text("first")
        with monkeypatch.context() as patch:
            be_node(patch, "b", "noflock", tmp_path)
            with publish() as theirs:
                for name in "w", "end":
                    (theirs / name).write_text("second")
        draft.mkdir(parents=True)
        (draft / "end").write_text("first")
    assert [(tmp_path / "out" / name).read_text() for name in ("w", "end")] == ["second"] * 2


def test_two_nodes_do_not_write_one_output(first_job, tmp_path, monkeypatch):
    first_job("localflock", tmp_path / "out.megatron3d-partial/lock")
    be_node(monkeypatch, "b", "localflock", tmp_path)
    with (
        pytest.raises(UserError, match="another job"),
        publish_file(tmp_path / "out", overwrite=True),
    ):
        pass


def test_a_node_removes_its_own_unfinished_tokenizing_and_no_fresh_one_of_another(
    tmp_path, monkeypatch
):
    folder, left = tmp_path / "records", {}
    for name, node in ("working", "a"), ("old", "a"), ("killed", "b"):
        monkeypatch.setattr("socket.gethostname", lambda node=node: node)
        left[name] = nodes.partial_path(folder)
        left[name].mkdir()
    (left["working"] / "codes.bin").touch()
    for name in "working", "old":
        os.utime(left[name], (0, 0))
    nodes.remove_abandoned(folder)
    assert list(tmp_path.iterdir()) == [left["working"]]


def test_a_cache_that_another_node_builds_meanwhile_is_found(tmp_path, monkeypatch):
    (tmp_path / "cache").mkdir()
    IndexCache(tmp_path / "theirs").fetch("test", "key", 8, lambda: np.arange(8, dtype=np.uint8))
    (index,) = (tmp_path / "theirs").iterdir()
    missing, real = cache_failed_lookups(monkeypatch, tmp_path), fcntl.fcntl

    def wait_for_the_builder(*how):
        os.link(index, tmp_path / "cache" / index.name)
        missing[tmp_path / "cache" / index.name] = time.monotonic() + 60
        return real(*how)

    monkeypatch.setattr("fcntl.fcntl", wait_for_the_builder)
    found = IndexCache(tmp_path / "cache").fetch("test", "key", 8, partial(pytest.fail, "built"))
    assert found.tolist() == list(range(8))


def test_two_nodes_tokenize_at_once_where_locks_are_local(tmp_path, monkeypatch):
    stored, encoded = ROOT / "tests/checkpoint/format_1_posttrain", tokenized._encoded
    flags = f"--pretrained-checkpoint {stored}/base --data-path {stored}/pairs.jsonl"
    request, counts = rig.request_for("sft", flags, f"--data-cache-path {tmp_path}/cache"), []

    def tokenize_on(node):
        with monkeypatch.context() as patch:
            be_node(patch, node, "localflock", tmp_path)
            prepare(request, recipe=STEPS["sft"]).open_data()

    def overtaken(*what):
        monkeypatch.setattr(tokenized, "_encoded", encoded)
        tokenize_on("b")
        counts.append(len(list(tmp_path.glob("cache/*.partial"))))
        return encoded(*what)

    monkeypatch.setattr(tokenized, "_encoded", overtaken)
    tokenize_on("a")
    assert counts == [1] and not list(tmp_path.glob("cache/*.partial"))


@pytest.mark.parametrize("name", ["run", "run/iter_0000003"])
def test_a_checkpoint_that_another_node_has_just_written_is_found(name, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "tests/checkpoint/format_1", tmp_path / "run")
    cache_failed_lookups(monkeypatch, tmp_path)[tmp_path / name] = time.monotonic() + 60
    assert not (tmp_path / name).exists()
    chosen = choose_checkpoint(CheckpointConfig(load=tmp_path / name, save=tmp_path / name))
    assert chosen.checkpoint.path == tmp_path / "run/iter_0000003"


def on_nfs(job, world, root, **mount):
    with pytest.MonkeyPatch.context() as patch:
        cache_failed_lookups(patch, root, **mount)
        with world.together():
            assert not (root / "new/run").exists()
        loop.train(job, world)


@pytest.mark.parametrize(
    "mount",
    [{"seconds": 999}, pytest.param({"seconds": 2, "nocto": True}, marks=pytest.mark.slow)],
)
def test_a_first_launch_on_two_nodes_saves(mount, tmp_path):
    flags = f"--train-iters 2 --save-interval 1 --save {tmp_path}/new/run --load {tmp_path}/new/run"
    on_ranks(partial(on_nfs, root=tmp_path, **mount), flags, layout(dp=2))
    assert len(list(tmp_path.glob("new/run/iter_*/rank_*"))) == 4
