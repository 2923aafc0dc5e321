"""The life of one rank: check alone, meet the others, work, and fail with one voice."""

import contextlib
import time
from collections.abc import Callable, Iterator
from datetime import timedelta

import torch
import torch.distributed as dist

from megatron.config.command_line import Request
from megatron.config.errors import UserError
from megatron.parallel.device import activate
from megatron.parallel.world import Store, World, rendezvous
from megatron.training.job import Customize, Job, prepare
from megatron.training.local_ranks import SECONDS_TO_BE_STOPPED, reported_by_first
from megatron.training.notices import log, show_notices


def run_rank(
    request: Request, work: Callable[[Job, World], None], customize: Customize | None = None
) -> None:
    place, levels = request.launch, request.config.logging
    is_last = place.rank == place.world_size - 1
    show_notices(levels.log_level if is_last else levels.log_level_replica)
    with reported_by_first(place.local_rank):
        job = prepare(request, customize)
    for notice in job.notices:
        log.warning(notice)
    activate(job.hardware.device, job.config.compute, place)
    if place.world_size == 1:
        with _memory_advice():
            work(job, World(job.topology, job.hardware.device))
        return
    with _reported_once(rendezvous(place)), _memory_advice():
        world = _meet(job)
        work(job, world)
        world.control.exchange(None)  # nobody hangs up while another still listens
    dist.destroy_process_group()


def _meet(job: Job) -> World:
    timeout = timedelta(minutes=job.config.launch.distributed_timeout_minutes)
    device, backend, shares_memory, _ = job.hardware
    world = World(job.topology, device, backend, timeout, shares_memory)
    if len(starts := set(world.control.exchange(job.origin.counters.iteration))) > 1:
        raise UserError(
            f"the ranks would resume from different iterations, {sorted(starts)}. "
            "Put --load on a file system that all nodes share."
        )
    return world


@contextlib.contextmanager
def _memory_advice() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        # torch's CPU allocator raises a plain RuntimeError.
        is_full = isinstance(error, torch.OutOfMemoryError | MemoryError)
        if not is_full and "can't allocate memory" not in str(error):
            raise
        raise UserError(
            "a rank ran out of memory. For activations, lower --micro-batch-size or add "
            "--checkpoint-activations. For the model, raise --zero-stage, TP or PP on more ranks. "
            f"({str(error).partition('. If reserved')[0]})"
        ) from None


@contextlib.contextmanager
def _reported_once(store: Store) -> Iterator[None]:
    """One rank's failure makes all the others fail. Only the first says why."""
    try:
        yield
    except Exception:
        is_first = False
        with contextlib.suppress(dist.DistError):  # the store may have died with its rank
            is_first = store.add("failures", 1) == 1
        time.sleep(0 if is_first else SECONDS_TO_BE_STOPPED)
        raise
