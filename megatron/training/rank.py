"""The life of one rank: check alone, meet the others, work, and fail with one voice."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from megatron.checkpoint.manifest import Damaged
from megatron.config.errors import UserError
from megatron.config.flags.command_line import Request
from megatron.config.notices import log, show_notices
from megatron.engine.attention_choice import choose_attention_kernels
from megatron.engine.kernel_check import calls_of, check_kernels
from megatron.launch import signals
from megatron.launch.failures import reported_by_first, reported_once
from megatron.launch.rendezvous import Rendezvous
from megatron.launch.watchdog import Watchdog
from megatron.parallel.device import activate
from megatron.parallel.group import Group
from megatron.parallel.heartbeat import Heartbeat
from megatron.parallel.nccl import launch_in_order
from megatron.parallel.world import World
from megatron.planner.advice import memory_advice
from megatron.training.agreement import require_one_run
from megatron.training.job import PRETRAINING, Customize, Job, Recipe, prepare

Work = Callable[[Job, World], None]


def run_rank(
    request: Request, work: Work, customize: Customize | None = None, recipe: Recipe = PRETRAINING
) -> None:
    place, levels = request.launch, request.config.logging
    is_last = place.rank == place.world_size - 1
    show_notices(levels.log_level if is_last else levels.log_level_replica)
    timeout = timedelta(minutes=request.config.launch.distributed_timeout_minutes)
    launch_in_order(request.config)
    with reported_by_first(place.local_rank):
        job = prepare(request, customize, recipe)
        for notice in job.notices:
            log.warning(notice)
        offloads = job.config.optimizer.optimizer_cpu_offload
        activate(job.hardware.device, job.config.compute, place, offloads)
        rendezvous = Rendezvous(place, timeout) if place.world_size > 1 else None

    with contextlib.ExitStack() as stack:
        if rendezvous:
            stack.enter_context(reported_once(place.rank, rendezvous.is_first_to_fail))
            rendezvous.await_arrivals(signals.heard)
        _ = job.corpus  # its indexes may take long to build, so no short time-out runs yet
        if rendezvous:
            rendezvous.join()
        heartbeat = Heartbeat()
        folder = job.config.checkpoint.save or Path()
        watchdog = Watchdog(heartbeat, place, rendezvous, timeout.total_seconds(), folder)
        stack.enter_context(watchdog.watching())
        stack.enter_context(_memory_advice(job))
        if rendezvous:  # before the groups are made, since ranks of two layouts would hang there
            require_one_run(
                job, Group(place.rank, place.world_size, dist.group.WORLD, heartbeat=heartbeat)
            )
        device, backend, shares_memory, _ = job.hardware
        # The watchdog, which names the culprit, must come before a message's own time-out.
        patience = 2 * timeout + timedelta(minutes=1)
        world = World(job.topology, device, backend, patience, shares_memory, heartbeat)
        if device.type == "cuda":
            check_kernels(calls_of(job, world), world)
            choose_attention_kernels(job, world)
        _work_from_a_good_checkpoint(work, job, world, partial(prepare, request, customize, recipe))
        heartbeat.enter("exiting")
        world.control.exchange(None)  # nobody hangs up while another still listens
    if rendezvous:
        dist.destroy_process_group()


def _work_from_a_good_checkpoint(
    work: Work, job: Job, world: World, prepare_again: Callable[[list[Damaged]], Job]
) -> None:
    """A wrong checksum shows only on loading. All ranks hear of it, and fall back together."""
    damage: list[Damaged] = []
    while True:
        try:
            return work(job, world)
        except Damaged as error:
            if any(each.file == error.file for each in damage):  # a named model has no substitute
                raise
            damage.append(Damaged(*error.args))  # its traceback would keep the model alive
        gc.collect()
        told, job = job.notices, prepare_again(damage)
        for notice in job.notices:
            if notice not in told:
                log.warning(notice)
        require_one_run(job, world.control)


@contextlib.contextmanager
def _memory_advice(job: Job) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        # torch's CPU allocator raises a plain RuntimeError.
        is_full = isinstance(error, torch.OutOfMemoryError | MemoryError)
        if not is_full and "can't allocate memory" not in str(error):
            raise
        where = job.hardware.device, job.launch.local_size
        advice = memory_advice(job.config, job.topology, job.layout, *where)
        cause = str(error).partition(". If reserved")[0]
        raise UserError(f"rank {job.launch.rank} ran out of memory ({cause}). {advice}") from None
