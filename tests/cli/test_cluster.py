"""Hosts that are network namespaces, joined by a bridge. `make test-cluster` runs this."""

import contextlib
import json
import os
import signal
import subprocess
import sys

import pytest

from tests.harness import ROOT, command, train

pytestmark = pytest.mark.cluster

ADDRESSES = [f"192.0.2.{number}" for number in range(1, 5)]


def ip(words):
    subprocess.run(["ip", *words.split()], check=True)


@pytest.fixture
def hosts():
    names = [f"megatron-{os.getpid()}-{number}" for number in range(len(ADDRESSES))]
    with contextlib.ExitStack() as stack:
        for name in names:
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
        ip(f"-n {names[0]} link add wire type bridge")
        for port, name in enumerate(names[1:]):
            ip(f"-n {names[0]} link add port{port} type veth peer name wire netns {name}")
            ip(f"-n {names[0]} link set port{port} master wire up")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip(f"-n {name} address add {address}/24 dev wire")
            ip(f"-n {name} link set wire up")
            ip(f"-n {name} link set lo up")
        yield names


def test_two_hosts_train_one_job_through_torchrun(hosts, tmp_path):
    flags = command(
        "--train-iters 6 --pipeline-model-parallel-size 2 --pipeline-schedule zb-v --zero-stage 2",
        f"--save {tmp_path}/checkpoints --metrics-file {tmp_path}/metrics",
    )
    with contextlib.ExitStack() as stack:
        jobs = []
        for number, name in enumerate(hosts[:2]):
            launcher = f"""
                ip netns exec {name} {sys.executable} -m torch.distributed.run --nnodes 2
                --node-rank {number} --nproc-per-node 2 --master-addr {ADDRESSES[0]}
                {ROOT}/pretrain_gpt.py --data-cache-path {tmp_path}/{name}
            """
            environ = os.environ | {"GLOO_SOCKET_IFNAME": "wire"}
            jobs.append(
                stack.enter_context(subprocess.Popen(launcher.split() + flags, env=environ))
            )
            stack.callback(jobs[-1].terminate)
        assert [job.wait(timeout=200) for job in jobs] == [0, 0]
    rows = map(json.loads, (tmp_path / "metrics").read_text().splitlines())
    assert [row["loss"] for row in rows] == pytest.approx(train("--train-iters 6").losses, rel=1e-5)
    assert len(list((tmp_path / "checkpoints/iter_0000006").glob("rank_*"))) == 4


#: One host's eight ranks. They are forked, and so share one import of torch.
HOST = """
import multiprocessing, os, resource, sys
from pathlib import Path

import torch._dynamo

import megatron
from benchmarks.scale.sockets import count_sockets
from megatron.training import loop

def rank(number):
    os.environ.update(RANK=str(number), LOCAL_RANK=str(number % 8))
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 1024))  # Too few for the store, until raised.
    def counting(trainer, reports, run=loop.Trainer.run):
        run(trainer, reports)
        Path(sys.argv[2], str(number)).write_text(str(count_sockets()))
    loop.Trainer.run = counting
    megatron.pretrain(sys.argv[3:])

fork, first = multiprocessing.get_context("fork"), 8 * int(sys.argv[1])
ranks = [fork.Process(target=rank, args=(first + number,)) for number in range(8)]
for each in ranks:
    each.start()
for each in ranks:
    each.join()
sys.exit(any(each.exitcode for each in ranks))
"""


def sockets_after_a_job(hosts, folder, *flags):
    """Runs 32 ranks, and returns how many sockets each had after its last save."""
    folder.mkdir()
    environ = os.environ | {"GLOO_SOCKET_IFNAME": "wire", "OMP_NUM_THREADS": "1"}
    environ |= {"WORLD_SIZE": "32", "LOCAL_WORLD_SIZE": "8"}
    environ |= {"MASTER_ADDR": ADDRESSES[0], "MASTER_PORT": "29500"}
    with contextlib.ExitStack() as stack:
        jobs = []
        for number, name in enumerate(hosts):
            words = ["ip", "netns", "exec", name, sys.executable, "-c", HOST, str(number), folder]
            job = subprocess.Popen(
                [*words, *command(*flags)], env=environ, cwd=ROOT, start_new_session=True
            )
            jobs.append(stack.enter_context(job))
            stack.callback(kill_if_running, job)
        assert [job.wait(timeout=400) for job in jobs] == [0] * len(hosts)
    return [int((folder / str(rank)).read_text()) for rank in range(32)]


def kill_if_running(job):
    if job.poll() is None:
        os.killpg(job.pid, signal.SIGKILL)


def test_32_ranks_on_four_hosts_train_save_and_resume_with_few_sockets(hosts, tmp_path):
    run = "--train-iters 6 --global-batch-size 64 --eval-interval 3 --eval-iters 1"
    saves = tmp_path / "checkpoints"
    flags = f"""
        {run} --save {saves} --load {saves} --save-interval 2 --metrics-file {tmp_path}/metrics
        --distributed-backend gloo
    """  # The hosts have one /dev/shm, which must not stand in for their network.
    layouts = (
        "--tensor-model-parallel-size 2 --pipeline-model-parallel-size 4 --exit-interval 3",
        "--zero-stage 2",
    )
    for number, layout in enumerate(layouts):
        of_store, *others = sockets_after_a_job(hosts, tmp_path / str(number), flags, layout)
        print(f"Sockets: {of_store} on rank 0, and {min(others)} to {max(others)} on the others.")
        assert max(others) < 64 and of_store < 64 + 2 * 32
        assert (saves / f"iter_{3 * (number + 1):07d}").exists()
    rows = map(json.loads, (tmp_path / "metrics").read_text().splitlines())
    losses = [row["loss"] for row in rows if "grad_norm" in row]
    assert losses == pytest.approx(train(run).losses, rel=1e-5)
