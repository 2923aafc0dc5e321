"""Starts a run's CUDA graphs, on all ranks or on none."""

import gc

import torch

from megatron.model.batch import MicroBatch
from megatron.parallel.world import World
from megatron.pipeline.capture import capture_graphs, drop_graphs
from megatron.pipeline.executor import Executor
from megatron.training.job import Job
from megatron.training.notices import log


def start_graphs(job: Job, world: World, executor: Executor, batch: MicroBatch) -> bool:
    """Every rank calls it, even one whose card has no room for graphs. Says whether they are on."""
    wanted, fault = job.graph_obstacle is None, None
    if wanted:
        sizes = job.config.batch
        try:
            capture_graphs(
                executor, batch, sizes.full_size // sizes.micro_batch_size // world.data.size
            )
        except RuntimeError as error:  # CUDA's refusals and a lack of memory are all of this type.
            fault = str(error).partition("\n")[0].rstrip(".") or repr(error)
    faults, without = world.control.all_reduce(
        torch.tensor([bool(fault), not wanted]).int()
    ).tolist()
    if faults:
        rank, first = next(each for each in enumerate(world.control.exchange(fault)) if each[1])
        where = f" on rank {rank}" * (world.topology.size > 1)
        if world.is_last:
            log.warning(f"CUDA graphs failed{where}, so the run goes on without them: {first}.")
    if wanted and (faults or without):
        drop_graphs(executor)
        gc.collect()
    torch.cuda.empty_cache()
    if wanted and world.device.type == "cuda":  # The eager trial is no part of a step.
        torch.cuda.reset_peak_memory_stats(world.device)
    return not (faults or without)
