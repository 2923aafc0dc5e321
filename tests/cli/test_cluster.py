"""Two hosts, each a network namespace, joined by a veth pair. `make test-cluster` runs this."""

import contextlib
import json
import os
import subprocess
import sys

import pytest

from tests.harness import ROOT, command, train

pytestmark = pytest.mark.cluster

ADDRESSES = "192.0.2.1", "192.0.2.2"


def ip(words):
    subprocess.run(["ip", *words.split()], check=True)


@pytest.fixture
def hosts():
    names = [f"megatron-{os.getpid()}-{number}" for number in range(2)]
    with contextlib.ExitStack() as stack:
        for name in names:
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
        ip(f"-n {names[0]} link add wire type veth peer name wire netns {names[1]}")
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
        for number, name in enumerate(hosts):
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
