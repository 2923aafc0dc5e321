"""Where the ranks run, and what their launcher told them."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from megatron.config.errors import UserError
from megatron.config.fields import Config, flag
from megatron.config.mpi import LOCAL_RANKS, MpiProcess
from megatron.config.slurm import Task
from megatron.config.variables import number, text

_RESTART_COUNTS = "TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT"


@dataclass(frozen=True)
class Launch:
    """This process's place in the job."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1
    #: The file through which the ranks of --nproc find each other.
    rendezvous_file: Path | None = None
    #: The host and port where the ranks of a launcher or of srun meet.
    address: tuple[str, int] | None = None
    #: How often the ranks have been started again after a failure, or the job requeued.
    restarts: int = 0
    #: Set if srun started this rank itself.
    task: Task | None = None
    #: The wall clock when the user's command was read.
    started: float = field(default_factory=time.time)


def local_rank_flag() -> Any:
    """The flag that the deepspeed launcher and torch.distributed.launch add to any command."""
    help = "This rank's number on its machine. Launchers pass it."
    return flag(help, None, aliases=("--local_rank",), at_least=-1)


@dataclass(frozen=True, kw_only=True)
class LaunchConfig(Config):
    """Processes and devices."""

    nproc: int | None = flag(
        "Start this many ranks on this machine. Leave it out under a launcher.",
        None,
        at_least=1,
        at_most=256,
    )
    max_restarts: int = flag(
        "With --nproc: how often to start the ranks again after one dies or hangs. They resume "
        "from --save.",
        0,
        at_least=0,
    )
    device: Literal["auto", "cpu", "cuda"] = flag("Where ranks run. auto prefers GPUs.", "auto")
    distributed_backend: Literal["nccl", "gloo"] = flag(
        "The library for collectives. On CPU ranks, nccl means Gloo with shared memory within a "
        "host. gloo is Gloo alone, and lets several ranks share a GPU.",
        "nccl",
    )
    distributed_timeout_minutes: float = flag(
        "The watchdog ends a job that makes no progress for this long.",
        30,
        above=0,
        at_most=100_000,
    )
    local_rank: int | None = local_rank_flag()

    def unused_flags(self) -> list[str]:
        return self.set_flags("max_restarts") if self.nproc is None else []

    def launch(self, environ: Mapping[str, str]) -> Launch:
        """Read the variables of srun, mpirun, torchrun and the deepspeed launcher.

        With --nproc, this is the place of the first of the ranks yet to be started.
        """
        if self.local_rank is not None and self.local_rank >= 0:
            environ = {**environ, "LOCAL_RANK": str(self.local_rank)}
        place = _place(environ)
        restarts = sum(number(environ, name, default=0) for name in _RESTART_COUNTS)
        if self.nproc is None:
            return replace(place, restarts=restarts)
        if place.task:
            raise UserError(
                f"--nproc needs 1 task, but srun started {place.world_size}, and each would start "
                f"{self.nproc} ranks of its own. Drop --nproc: the tasks are the ranks."
            )
        if place.world_size > 1:
            raise UserError(
                f"a launcher has already started {place.world_size} ranks. Drop --nproc."
            )
        return Launch(world_size=self.nproc, local_size=self.nproc, restarts=restarts)


def is_first_on_machine(environ: Mapping[str, str]) -> bool:
    """Whether this is local rank 0, which reports errors found before `Launch` is known."""
    names = "LOCAL_RANK", *LOCAL_RANKS, "SLURM_LOCALID"
    return next((environ[name] for name in names if name in environ), "0") == "0"


def _place(environ: Mapping[str, str]) -> Launch:
    # How many copies of itself torchrun, or else the deepspeed launcher, has joined.
    launchers = number(environ, "GROUP_WORLD_SIZE", number(environ, "CROSS_SIZE", default=0))
    # In a SLURM job mpirun starts its daemons by srun, whose variables the ranks then inherit.
    if process := MpiProcess.of(environ):
        if not launchers:
            return _from_mpirun(process, environ)
        _check_one_launcher_a_node("mpirun", process.size, process.local_size, launchers)
    elif task := Task.of(environ):
        if not launchers:
            return _from_srun(task, environ)
        _check_one_launcher_a_node("srun", task.tasks, task.local_tasks, launchers)
    return _from_launcher(environ)


def _from_srun(task: Task, environ: Mapping[str, str]) -> Launch:
    host = "127.0.0.1" if task.local_tasks == task.tasks else task.first_host
    place = Launch(task.rank, task.tasks, task.local_rank, task.local_tasks, task=task)
    return _checked("srun", place, {"MASTER_ADDR": host, "MASTER_PORT": str(task.port), **environ})


def _from_mpirun(process: MpiProcess, environ: Mapping[str, str]) -> Launch:
    if process.local_size < process.size and "MASTER_ADDR" not in environ:
        raise UserError(
            "mpirun has started ranks on several machines, but does not say where the first is. "
            "Pass its name on, as with `mpirun -x MASTER_ADDR=HOST`."
        )
    defaults = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(process.port)}
    place = Launch(process.rank, process.size, process.local_rank, process.local_size)
    return _checked("mpirun", place, {**defaults, **environ})


def _checked(starter: str, place: Launch, environ: Mapping[str, str]) -> Launch:
    """The place with its address, once RANK and the like, which scripts often set, match it."""
    sizes = {"WORLD_SIZE": place.world_size, "LOCAL_WORLD_SIZE": place.local_size}
    for name, expected in (sizes | {"RANK": place.rank, "LOCAL_RANK": place.local_rank}).items():
        if (found := number(environ, name, expected)) != expected:
            raise UserError(
                f"{name} is {found}, but {starter} makes it {expected} for task {place.rank} of "
                f"{place.world_size}. Unset {name}: {starter}'s own variables are enough."
            )
    return replace(place, address=_address(environ))


def _check_one_launcher_a_node(starter: str, tasks: int, local_tasks: int, launchers: int) -> None:
    if local_tasks > 1:
        one_a_node = "--ntasks-per-node 1" if starter == "srun" else "one process a node"
        raise UserError(
            f"a node needs 1 launcher, but {starter} started {local_tasks} on this one. Use "
            f"{one_a_node}, or drop the launcher and let the tasks be the ranks."
        )
    if launchers != tasks:
        raise UserError(
            f"{starter} started a launcher on {tasks} nodes, but this one counts {launchers}. "
            f"Give it --nnodes {tasks}, and the first node's address."
        )


def _from_launcher(environ: Mapping[str, str]) -> Launch:
    world_size = number(environ, "WORLD_SIZE", default=1)
    if world_size == 1:
        return Launch()
    if missing := [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if name not in environ]:
        raise UserError(
            f"WORLD_SIZE is {world_size}, but {' and '.join(missing)} are not set. "
            "Start the job with torchrun or srun, or unset WORLD_SIZE."
        )
    rank = number(environ, "RANK")
    if rank >= world_size:
        raise UserError(f"RANK is {rank}, but must be below WORLD_SIZE, which is {world_size}.")
    local_rank = number(environ, "LOCAL_RANK", default=0)
    local_size = number(environ, "LOCAL_WORLD_SIZE", number(environ, "LOCAL_SIZE", local_rank + 1))
    if local_rank >= local_size:
        raise UserError(
            f"LOCAL_RANK is {local_rank}, but must be below LOCAL_WORLD_SIZE, which is "
            f"{local_size}. Leave both as the launcher sets them."
        )
    return Launch(rank, world_size, local_rank, local_size, address=_address(environ))


def _address(environ: Mapping[str, str]) -> tuple[str, int]:
    if not 0 < (port := number(environ, "MASTER_PORT")) < 2**16:
        raise UserError(f"MASTER_PORT is {port}, but must be from 1 to 65535.")
    return text(environ, "MASTER_ADDR"), port
