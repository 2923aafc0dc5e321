"""SLURM's variables, made up. tests/slurm has the real ones."""

import itertools
import os
import pty
import shlex
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron import UserError
from megatron.config import slurm
from megatron.config.launch import LaunchConfig
from megatron.config.slurm import first_host, job_end_time, tasks_on
from megatron.parallel.device import choose_hardware

#: A batch script's own shell has these too.
JOB = {"SLURM_JOB_ID": "77", "SLURM_NTASKS": "28", "SLURM_PROCID": "0", "SLURM_NODEID": "0"}
TASK = JOB | {
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "28",
    "SLURM_STEP_NODELIST": "gpu[01-03,07]",
    "SLURM_STEP_TASKS_PER_NODE": "8(x3),4",
    "SLURM_NODEID": "3",
    "SLURM_PROCID": "26",
    "SLURM_LOCALID": "2",
}
ONE_TASK_A_NODE = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_TASKS_PER_NODE": "1(x4)"}
TORCHRUN = {
    "GROUP_WORLD_SIZE": "4",
    "WORLD_SIZE": "32",
    "RANK": "29",
    "LOCAL_WORLD_SIZE": "8",
    "LOCAL_RANK": "5",
    "MASTER_ADDR": "gpu01",
    "MASTER_PORT": "6000",
}


def place(environ, **flags):
    return LaunchConfig(**flags).launch(environ)


def numbers(launch):
    return launch.rank, launch.world_size, launch.local_rank, launch.local_size


@st.composite
def node_lists(draw):
    """A compressed list, and the first host in it."""

    def span():
        low, width = draw(st.integers(0, 120)), draw(st.integers(1, 4))
        first, last = (f"{n:0{width}}" for n in (low, low + draw(st.integers(0, 3))))
        return first if first == last else f"{first}-{last}", first

    def bracket():
        prefix = draw(st.sampled_from(["gpu", "r-", "a.b", "n_x"]))
        spans, firsts = zip(*some(span), strict=True)
        return f"{prefix}[{','.join(spans)}]", prefix + firsts[0]

    def entry():
        parts = some(bracket, most=2) if draw(st.booleans()) else [("login1", "login1")]
        return tuple(map("".join, zip(*parts, strict=True)))

    def some(make, most=3):
        return [make() for _ in range(draw(st.integers(1, most)))]

    entries, firsts = zip(*some(entry), strict=True)
    return ",".join(entries), firsts[0]


@given(node_lists())
def test_the_first_host_of_a_compressed_list(case):
    node_list, expected = case
    assert first_host(node_list) == expected


@given(st.lists(st.sampled_from([1, 4, 8, 12]), min_size=1, max_size=30))
def test_the_tasks_of_each_node(counts):
    runs = [(count, len(list(same))) for count, same in itertools.groupby(counts)]
    text = ",".join(f"{count}(x{nodes})" if nodes > 1 else str(count) for count, nodes in runs)
    assert [tasks_on(node, text) for node in range(len(counts))] == counts


def test_the_tasks_of_an_srun_are_the_ranks():
    launch = place(TASK)
    assert numbers(launch) == (26, 28, 2, 4) and launch.address[0] == "gpu01"
    copied = {"RANK": "26", "WORLD_SIZE": "28", "MASTER_ADDR": "gpu01-ib", "MASTER_PORT": "6000"}
    assert place(TASK | copied).address == ("gpu01-ib", 6000)


def test_neighbouring_jobs_and_sruns_meet_at_different_ports():
    ids = itertools.product(map(str, range(4_000_000, 4_000_050)), "0123")
    ports = {place(TASK | {"SLURM_JOB_ID": j, "SLURM_STEP_ID": s}).address[1] for j, s in ids}
    assert len(ports) == 200 and all(1024 < port < 32768 for port in ports)


@pytest.mark.parametrize("environ", [JOB, TASK | {"SLURM_STEP_NUM_TASKS": "1"}])
def test_a_batch_script_and_a_single_task_are_alone(environ):
    assert numbers(place(environ)) == (0, 1, 0, 1) and place(environ).address is None
    assert place(environ, nproc=4).world_size == 4


@pytest.mark.parametrize(
    ("shell", "command", "has_terminal", "ranks"),
    [
        ("-i", "PROBE", True, 1),
        ("-i", "PROBE < /dev/null", True, 1),
        ("-i", "echo | PROBE", True, 1),
        ("-i", "setsid --wait PROBE < /dev/null", True, 1),
        ("", "PROBE", True, 28),
        ("", "exec PROBE", True, 28),
        ("", "timeout 60 PROBE", False, 28),
    ],
)
def test_only_a_command_of_an_interactive_shell_is_alone(shell, command, has_terminal, ranks):
    """The shell is the task. Without a terminal, it is that of an srun typed at such a prompt."""
    probe = "import os, megatron.config.launch as m; print(m._place(os.environ).world_size)"
    line = command.replace("PROBE", shlex.join([sys.executable, "-c", probe]))
    words = ["bash", "--norc", *shell.split(), "-c", f"export SLURM_TASK_PID=$$; {line}; true"]
    ours, theirs = pty.openpty()
    with os.fdopen(ours), os.fdopen(theirs) as terminal:
        done = subprocess.run(
            ["setsid", "--wait", *["--ctty"] * has_terminal, *words],
            env=os.environ | TASK | {"SLURM_PTY_PORT": "1"},
            stdin=terminal if has_terminal else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=terminal,
        )
    assert int(done.stdout) == ranks


def test_with_one_torchrun_a_node_its_variables_count():
    launch = place(TASK | ONE_TASK_A_NODE | TORCHRUN | {"TORCHELASTIC_RESTART_COUNT": "2"})
    assert numbers(launch) == (29, 32, 5, 8)
    assert (launch.address, launch.restarts, launch.task) == (("gpu01", 6000), 2, None)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (TORCHRUN, "needs 1 launcher, but srun started 4 on this one"),
        ({"CROSS_SIZE": "4"}, "needs 1 launcher"),
        (ONE_TASK_A_NODE | TORCHRUN | {"GROUP_WORLD_SIZE": "1"}, "on 4 nodes, but .* counts 1"),
        (ONE_TASK_A_NODE | TORCHRUN | {"LOCAL_RANK": "8"}, "LOCAL_RANK is 8, but must be below"),
        ({"RANK": "0"}, "RANK is 0, but srun makes it 26"),
        ({"WORLD_SIZE": "32"}, "WORLD_SIZE is 32, but srun makes it 28"),
        ({"LOCAL_RANK": "0"}, "LOCAL_RANK is 0, but srun makes it 2"),
        ({"MASTER_PORT": "70000"}, "from 1 to 65535"),
        ({"MASTER_ADDR": ""}, "MASTER_ADDR is empty"),
        ({"SLURM_PROCID": "9" * 5000}, "Set it to a whole number"),
        ({"SLURM_STEP_NODELIST": "gpu[01-"}, "not a list"),
        ({"SLURM_STEP_TASKS_PER_NODE": "8(x3)"}, "no count for SLURM_NODEID 3"),
        ({"SLURM_STEP_TASKS_PER_NODE": "0(x4)"}, "no count"),
    ],
)
def test_a_conflict_is_refused_with_both_values(changes, message):
    with pytest.raises(UserError, match=message):
        place(TASK | changes)


def test_nproc_is_refused_when_every_task_would_obey_it():
    with pytest.raises(UserError, match="needs 1 task, but srun started 28"):
        place(TASK, nproc=8)


def test_max_restarts_has_no_effect_without_nproc():
    assert LaunchConfig(max_restarts=2).unused_flags() == ["--max-restarts"]
    assert LaunchConfig(max_restarts=2, nproc=2).unused_flags() == []


def test_a_rank_takes_its_gpu_whether_or_not_it_sees_the_others(monkeypatch):
    def hardware(seen, on_node):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: seen)
        return choose_hardware(LaunchConfig(), place(TASK | {"SLURM_GPUS_ON_NODE": str(on_node)}))

    assert hardware(seen=4, on_node=4) == (torch.device("cuda:2"), "nccl", False, ())
    assert hardware(seen=1, on_node=4) == (torch.device("cuda:0"), "nccl", False, ())
    assert "Only 4 of a node's 8 GPUs" in hardware(seen=8, on_node=8).notices[0]
    with pytest.raises(UserError, match=r"4 ranks .* but it has 1"):
        hardware(seen=1, on_node=1)


@pytest.mark.parametrize(
    ("squeue", "expected"),
    [
        ("echo 177 1800000001; echo 77 1800000002", 1800000002),
        ("echo 77 NONE", None),
        ("exit 1", None),
    ],
)
def test_an_older_slurm_is_asked_for_the_end_time(squeue, expected, tmp_path):
    environ = JOB | {"PATH": str(tmp_path)}
    assert job_end_time(environ) is None
    (tmp_path / "squeue").write_text(f"#!/bin/sh\n{squeue}\n")
    (tmp_path / "squeue").chmod(0o755)
    assert job_end_time(environ) == expected
    assert job_end_time(environ | {"SLURM_JOB_END_TIME": "1900000000"}) == 1900000000
    assert job_end_time({"PATH": str(tmp_path)}) is None


def test_a_silent_controller_is_not_waited_for(tmp_path, monkeypatch):
    (tmp_path / "squeue").write_text("#!/bin/sh\nexec /bin/sleep 600\n")
    (tmp_path / "squeue").chmod(0o755)
    monkeypatch.setattr(slurm, "_SQUEUE_SECONDS", 0.05)
    assert job_end_time(JOB | {"PATH": str(tmp_path)}) is None
