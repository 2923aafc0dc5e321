"""Starts each contender in processes of its own, and lets them take turns on the same cores."""

import contextlib
import multiprocessing
import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from unittest import mock

from benchmarks.training.contenders import GEMM, OURS, Turn, contend
from benchmarks.training.scenarios import Scenario

_WARM_UP_STEPS = 2
#: What we set for ourselves with mallopt: freed memory is kept, not faulted in again.
_KEEP_MEMORY = f"glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={1 << 40}"


def race(scenario: Scenario, rounds: int) -> dict[str, list[Turn]]:
    names = [OURS, *scenario.peers, GEMM]
    turns: dict[str, list[Turn]] = {name: [] for name in names}
    for heat in [[name] for name in names] if scenario.serial else [names]:
        with contextlib.ExitStack() as stack:
            ranks = {name: stack.enter_context(_started(name, scenario)) for name in heat}
            for name in heat:
                _turn(ranks[name], _WARM_UP_STEPS)
            for number in range(rounds):
                for name in heat if number % 2 else reversed(heat):
                    turns[name].append(_turn(ranks[name], scenario.steps_a_turn))
    return turns


def _turn(ranks: list[Connection], steps: int) -> Turn:
    for rank in ranks:
        rank.send(steps)
    return Turn(*map(max, zip(*(rank.recv() for rank in ranks), strict=True)))


@contextlib.contextmanager
def _started(name: str, scenario: Scenario) -> Iterator[list[Connection]]:
    size = 1 if name == GEMM else scenario.ranks
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    context, lines, processes = multiprocessing.get_context("spawn"), [], []
    try:
        for rank in range(size):
            environment = _tuning(name, scenario) | {
                "OMP_NUM_THREADS": len(os.sched_getaffinity(0)) // size,
                **dict.fromkeys(("RANK", "LOCAL_RANK"), rank),
                **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), size),
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": port,
                "GLOO_SOCKET_IFNAME": "lo",
                "DS_ACCELERATOR": "cpu",
                "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            }
            line, theirs = context.Pipe()
            process = context.Process(target=contend, args=(name, scenario, theirs))
            with theirs, mock.patch.dict(os.environ, {k: str(v) for k, v in environment.items()}):
                process.start()
            lines.append(line)
            processes.append(process)
        yield lines
        for line in lines:
            line.send(0)
        for process in processes:
            process.join(timeout=10)
    finally:
        for process in processes:
            process.kill()


def _tuning(name: str, scenario: Scenario) -> dict[str, object]:
    if name == OURS or "untuned" in name or scenario.device != "cpu":
        return {}
    return peer_tuning(scenario.data.parent, keeps_memory=scenario.for_speed)


def peer_tuning(scratch: Path, keeps_memory: bool = True) -> dict[str, object]:
    """Peers get two things that few users know of. We, and the untuned peer, get neither."""
    # MKL keeps its best kernels for Intel's CPUs, unless this function says that it is on one.
    shim = scratch / "mkl_shim.so"
    if not shim.exists():
        source = b"int mkl_serv_intel_cpu_true(void) { return 1; }"
        subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", shim], input=source, check=True)
    return {"LD_PRELOAD": shim} | ({"GLIBC_TUNABLES": _KEEP_MEMORY} if keeps_memory else {})
