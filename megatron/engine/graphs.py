"""Starts a run's CUDA graphs, on all ranks or on none."""

import gc

import torch

from megatron.config.errors import first_line
from megatron.config.notices import log
from megatron.engine.spec import EngineSpec
from megatron.model.batch import MicroBatch
from megatron.parallel.world import World
from megatron.pipeline.capture import capture_graphs, drop_graphs
from megatron.pipeline.executor import Executor

#: NCCL and validation need this share of a card. The planner cannot see other processes there.
_LEAST_FREE_SHARE = 0.08


def start_graphs(spec: EngineSpec, world: World, executor: Executor, batch: MicroBatch) -> bool:
    """Says whether graphs are on. Every rank calls it, even one whose card has no room for them."""
    wanted = spec.graph_obstacle is None
    fault = _capture(spec, world, executor, batch) if wanted else None
    own = torch.tensor([bool(fault), not wanted], dtype=torch.int32)
    faults, without = world.control.all_reduce(own).tolist()
    if faults or 0 < without < world.control.size:
        causes = world.control.exchange(fault or spec.graph_obstacle)
        rank, first = next(each for each in enumerate(causes) if each[1])
        where = f" on rank {rank}" * (world.topology.size > 1)
        if world.is_last:
            log.warning(f"CUDA graphs failed{where}, so the run goes on without them: {first}.")
    if wanted and (faults or without):
        drop_graphs(executor)
        gc.collect()
        torch.cuda.empty_cache()
    return not (faults or without)


def _capture(spec: EngineSpec, world: World, executor: Executor, batch: MicroBatch) -> str | None:
    """Returns what went wrong, if anything did."""
    micro_batches = spec.config.batch.micro_batches(world.dp_group.size)
    try:
        capture_graphs(executor, batch, micro_batches)
    except RuntimeError as error:  # CUDA's refusals and a lack of memory are all of this type.
        return first_line(error)
    return None if _leave_room(world.device) else "they leave too little of the card's memory free"


def _leave_room(device: torch.device) -> bool:
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)  # The eager trial is no part of a step.
    free, total = torch.cuda.mem_get_info(device)
    return free >= _LEAST_FREE_SHARE * total
