"""Contenders in processes of their own, which take turns on the same cores."""

import contextlib
import multiprocessing
import os
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

#: What we set for ourselves with mallopt: freed memory is kept, not faulted in again.
_KEEP_MEMORY = f"glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={1 << 40}"

#: One line to each of a contender's ranks.
Lines = list[Connection]


@contextlib.contextmanager
def started(
    contend: Callable[[Connection], None], ranks: int = 1, tuning: Mapping[str, object] = {}
) -> Iterator[Lines]:
    """`contend` answers each number that it receives, and returns at 0."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    context, lines, processes = multiprocessing.get_context("spawn"), [], []
    try:
        for rank in range(ranks):
            environment = {
                **tuning,
                "OMP_NUM_THREADS": len(os.sched_getaffinity(0)) // ranks,
                **dict.fromkeys(("RANK", "LOCAL_RANK"), rank),
                **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), ranks),
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": port,
                "GLOO_SOCKET_IFNAME": "lo",
                "DS_ACCELERATOR": "cpu",
                "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            }
            line, theirs = context.Pipe()
            process = context.Process(target=_quietly, args=(contend, theirs))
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


def _quietly(contend: Callable[[Connection], None], driver: Connection) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # some peers chatter
    contend(driver)


def take_turns(
    contenders: Mapping[str, Lines], rounds: int, steps: int = 1, warm_up: int = 1
) -> dict[str, list[list[Any]]]:
    """Every rank's answer to each turn. The order alternates."""
    names, answers = list(contenders), {name: [] for name in contenders}
    for lines in contenders.values():
        _turn(lines, warm_up)
    for number in range(rounds):
        for name in names if number % 2 else reversed(names):
            answers[name].append(_turn(contenders[name], steps))
    return answers


def _turn(lines: Lines, steps: int) -> list[Any]:
    for line in lines:
        line.send(steps)
    return [line.recv() for line in lines]


def ratio_with_range(over: Sequence[float], under: Sequence[float]) -> str:
    ratios = [a / b for a, b in zip(over, under, strict=True)]
    return f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def report_rates(title: str, rates: Mapping[str, Sequence[float]]) -> None:
    """Of each round. The first contender is compared with the others."""
    (first, ours), *_ = rates.items()
    print(f"\n{title:36}{'tokens/s':>10}  {first} / this (range)")
    for name, each in rates.items():
        ratio = ratio_with_range(ours, each) * (name != first)
        print(f"{name:36}{median(each):10,.0f}  {ratio}", flush=True)


def peer_tuning(scratch: Path, keeps_memory: bool = True) -> dict[str, object]:
    """Peers get two things that few users know of. We, and the untuned peer, get neither."""
    # MKL keeps its best kernels for Intel's CPUs, unless this function says that it is on one.
    shim = scratch / "mkl_shim.so"
    if not shim.exists():
        source = b"int mkl_serv_intel_cpu_true(void) { return 1; }"
        subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", shim], input=source, check=True)
    return {"LD_PRELOAD": shim} | ({"GLIBC_TUNABLES": _KEEP_MEMORY} if keeps_memory else {})
