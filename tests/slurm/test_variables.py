"""What a real srun sets, and how ranks meet under it. `make test-cluster` runs this."""

import json
import re
import sys
import time

import pytest
from hypothesis import HealthCheck, given, settings

from megatron.config.slurm import first_host
from tests.config.test_slurm import node_lists
from tests.harness import command

pytestmark = pytest.mark.cluster

PRINT_PLACE = """
import dataclasses, json, os
from megatron.config.launch import LaunchConfig
place = dataclasses.asdict(LaunchConfig().launch(os.environ))
print(json.dumps(place | {"seen": os.environ.get("CUDA_VISIBLE_DEVICES")}, default=str))
"""
PRINT_END = """
import os
from megatron.config.slurm import job_end_time
print(job_end_time(os.environ))
"""
HOLDING_A_PORT = """
import socket, subprocess, sys
with socket.create_server(("", 6000)):
    sys.exit(subprocess.call(sys.argv[1:]))
"""


def places(slurm, options):
    lines = slurm.run("srun", *options.split(), sys.executable, "-c", PRINT_PLACE).splitlines()
    return sorted(map(json.loads, lines), key=lambda place: place["rank"])


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(case=node_lists())
def test_the_first_host_is_the_one_that_scontrol_finds(slurm, case):
    node_list, _ = case
    assert first_host(node_list) == slurm.run("scontrol", "show", "hostnames", node_list).split()[0]


def test_uneven_tasks_on_two_nodes_know_their_places(slurm):
    found = places(slurm, "--nodes 2 --ntasks 3 --distribution cyclic")
    numbers = [(each["rank"], each["local_rank"], each["local_size"]) for each in found]
    assert numbers == [(0, 0, 2), (1, 0, 1), (2, 1, 2)]
    assert [each["address"] for each in found] == [["gpu09", found[0]["address"][1]]] * 3


def test_tasks_that_are_bound_to_a_gpu_each_still_count_those_of_the_node(slurm):
    found = places(slurm, "--nodes 1 --ntasks 2 --gpus-per-task 1")
    assert [(each["seen"], each["task"]["node_gpus"]) for each in found] == [("0", 2), ("1", 2)]


def test_a_batch_script_is_one_process_whatever_its_tasks(slurm, tmp_path):
    (tmp_path / "script").write_text(f"#!{sys.executable}\n{PRINT_PLACE}")
    slurm.submit("--wait", "--ntasks=4", "--output=place.out", "script")
    assert json.loads((tmp_path / "place.out").read_text())["world_size"] == 1


def test_the_end_of_the_job_is_known(slurm):
    end = float(slurm.run("srun", "--time=10", sys.executable, "-c", PRINT_END))
    assert end == pytest.approx(time.time() + 600, abs=30)


@pytest.mark.parametrize(
    ("start", "flags", "message"),
    [
        ("-n 2 megatron", "--nproc 2", "needs 1 task, but srun started 2"),
        ("-n 2 torchrun --standalone -m megatron", "", "needs 1 launcher, but srun started 2"),
        ("-N 2 torchrun --standalone -m megatron", "", "on 2 nodes, but this one counts 1"),
        ("-n 2 env RANK=0 megatron", "", "RANK is 0, but srun makes it 1"),
        ("-n 3 megatron", "--tensor-model-parallel-size 2", "multiple of 2 ranks, .* has 3"),
    ],
)
def test_a_mismatch_ends_the_job_at_once(slurm, start, flags, message):
    words = *start.split(), "pretrain", *command("--train-iters 1", flags)
    done = slurm.attempt("srun", "--kill-on-bad-exit", *words)
    assert done.returncode and re.search(f"megatron: error: .*{message}", done.stderr)


def test_a_port_that_is_taken_ends_the_job_at_once(slurm):
    job = "srun", "--kill-on-bad-exit", "-n2", "megatron", "pretrain", *command("--train-iters 1")
    done = slurm.attempt(sys.executable, "-c", HOLDING_A_PORT, *job, MASTER_PORT="6000")
    assert done.returncode and done.stderr.count("cannot listen on port 6000") == 1


def test_each_node_reports_a_mistake_once(slurm):
    done = slurm.attempt("srun", "--kill-on-bad-exit", "-N1", "-n3", "megatron", "bandwidth", "-x")
    assert done.returncode and done.stderr.count("megatron: error: ") == 1
