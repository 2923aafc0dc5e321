"""What SLURM tells a process about its job."""

import os
import re
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from megatron.config.errors import UserError
from megatron.config.variables import number, text

#: Rendezvous ports: below torchrun's, and below those that Linux gives to outgoing connections.
PORTS = range(20_000, 29_000)
_SQUEUE_SECONDS = 5

_SPAN = r"\d+(?:-\d+)?"
_HOSTS = rf"(?:[\w.-]|\[{_SPAN}(?:,{_SPAN})*\])+"


@dataclass(frozen=True)
class Task:
    """One of the several processes that an srun has started."""

    rank: int
    tasks: int
    local_rank: int
    local_tasks: int
    first_host: str
    #: The rendezvous port. All tasks derive the same, and other jobs and sruns get another.
    port: int
    cpus: int
    #: The GPUs of all the tasks on this node. A task that is bound to some sees only those.
    node_gpus: int

    @classmethod
    def of(cls, environ: Mapping[str, str]) -> Self | None:
        """This process's task, or None unless an srun has started several."""
        tasks = number(environ, "SLURM_STEP_NUM_TASKS", default=1)
        if tasks == 1 or _is_typed_at_a_prompt(environ):
            return None
        node = number(environ, "SLURM_NODEID")
        local_tasks = tasks_on(node, text(environ, "SLURM_STEP_TASKS_PER_NODE"))
        job, step = number(environ, "SLURM_JOB_ID"), number(environ, "SLURM_STEP_ID")
        return cls(
            rank=number(environ, "SLURM_PROCID"),
            tasks=tasks,
            local_rank=number(environ, "SLURM_LOCALID"),
            local_tasks=local_tasks,
            first_host=first_host(text(environ, "SLURM_STEP_NODELIST")),
            port=PORTS[(101 * job + step) % len(PORTS)],
            cpus=max(1, number(environ, "SLURM_CPUS_ON_NODE", default=1) // local_tasks),
            node_gpus=number(environ, "SLURM_GPUS_ON_NODE", default=0),
        )


def first_host(node_list: str) -> str:
    """The first host of a SLURM host list: `a1b3` for `a[1-2]b[3-4],login`."""
    if not re.fullmatch(rf"{_HOSTS}(?:,{_HOSTS})*", node_list):
        raise UserError(
            f"SLURM_STEP_NODELIST is {node_list!r}, not a list such as gpu[01-03,07]. "
            "Leave it as srun sets it."
        )
    return re.sub(r"\[(\d+).*?\]", r"\1", node_list).partition(",")[0]


def tasks_on(node: int, counts: str) -> int:
    """A node's entry in SLURM's task counts. `8(x3),4` is three nodes of eight and one of four."""
    nodes = 0
    for part in counts.split(","):
        if not (match := re.fullmatch(r"([1-9]\d{0,8})(?:\(x(\d{1,9})\))?", part)):
            break
        nodes += int(match[2] or 1)
        if node < nodes:
            return int(match[1])
    raise UserError(
        f"SLURM_STEP_TASKS_PER_NODE is {counts!r}, which has no count for SLURM_NODEID {node}. "
        "Leave both as srun sets them."
    )


def job_end_time(environ: Mapping[str, str]) -> float | None:
    """The wall clock at which SLURM ends the job, if it is known. Ask on one rank only."""
    if "SLURM_JOB_END_TIME" in environ:  # SLURM 22.05 does not set it
        return number(environ, "SLURM_JOB_END_TIME") or None
    if "SLURM_JOB_ID" not in environ:
        return None
    job = number(environ, "SLURM_JOB_ID")
    try:
        listing = subprocess.run(
            ["squeue", "--noheader", f"--jobs={job}", "--format=%A %e"],
            env={**environ, "SLURM_TIME_FORMAT": "%s"},
            capture_output=True,
            text=True,
            timeout=_SQUEUE_SECONDS,
        ).stdout
    except (OSError, subprocess.TimeoutExpired):  # a container may have no squeue
        return None
    # One task of an array has the id of the whole, and lists them all.
    match = re.search(rf"^{job} (\d+)$", listing, re.MULTILINE)
    return float(match[1]) if match else None


def _is_typed_at_a_prompt(environ: Mapping[str, str]) -> bool:
    """Whether the command was typed in the shell of `srun --pty bash`, which only task 0 has.

    Such a shell has a terminal, and gives each command a process group of its own. A script that is
    itself the task does not, and the tasks of an srun typed in that shell have no terminal.
    """
    if "SLURM_PTY_PORT" not in environ:
        return False
    task = number(environ, "SLURM_TASK_PID", default=0)
    (own_group, own_terminal), (group, terminal) = map(_group_and_terminal, (os.getpid(), task))
    return own_group != group and bool(own_terminal or terminal)


def _group_and_terminal(process: int) -> tuple[int, int]:
    """A process's group and controlling terminal. Each is 0 if there is none."""
    try:
        fields = Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:  # A container may hide the task.
        return 0, 0
    return int(fields[2]), int(fields[4])
