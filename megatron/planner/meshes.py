"""The meshes of ranks that a search tries, and the micro-batch sizes that each can have."""

import dataclasses
import itertools
import math
from collections.abc import Iterator

from megatron.config.errors import UserError
from megatron.config.topology import Topology
from megatron.planner.workload import Workload

MOST_STAGES = 256
_MICRO_BATCH_SIZES = 1, 2, 4, 8, 16, 32, 64
#: A search leaves a CP rank at least so many of a sample's positions.
_LEAST_POSITIONS = 4096

#: The names of the flags that a search must leave as they are.
Fixed = frozenset[str]


def topologies(run: Workload, world_size: int, fixed: Fixed) -> Iterator[Topology]:
    """Each TP size within a node, with each CP and PP size whose replicas can share the batch."""
    tensors = _divisors(min(world_size, run.cluster.ranks_per_node))
    pipes = [*range(1, min(MOST_STAGES, len(run.layers)) + 1)]
    if "tensor_model_parallel_size" in fixed:
        tensors = [run.topology.tp]
    if "pipeline_model_parallel_size" in fixed:
        pipes = [run.config.parallel.pipeline_model_parallel_size]
    least = micro_batch_sizes(run, fixed)[0]
    for tensor, context in itertools.product(tensors, _context_sizes(run, fixed)):
        for pipe in pipes if world_size % (tensor * context) == 0 else ():
            data, left_over = divmod(world_size, tensor * context * pipe)
            if not left_over and divides_batch(run, least, data):
                yield from _folds(run, Topology(dp=data, cp=context, tp=tensor, pp=pipe), fixed)


def comm_types(run: Workload, topology: Topology, fixed: Fixed) -> list[tuple[str, ...]]:
    """The values of --cp-comm-type to try. Unset is the all-to-all, if the key heads allow it."""
    if "cp_comm_type" in fixed:
        return [run.config.parallel.cp_comm_type]
    has_choice = topology.cp > 1 and run.config.model.query_groups % topology.along("tp", "cp") == 0
    return [(), ("p2p",)] if has_choice else [()]


def micro_batch_sizes(work: Workload, fixed: Fixed) -> list[int]:
    if "micro_batch_size" in fixed:
        return [work.config.batch.micro_batch_size]
    return [size * work.config.model.balanced_samples for size in _MICRO_BATCH_SIZES]


def divides_batch(work: Workload, micro_batch_size: int, data_size: int) -> bool:
    try:
        batch = dataclasses.replace(work.config.batch, micro_batch_size=micro_batch_size)
        batch.check_split(data_size)
        for step in batch.steps:
            batch.check_step(step.size, data_size)
    except UserError:
        return False
    return True


def _context_sizes(run: Workload, fixed: Fixed) -> list[int]:
    if "context_parallel_size" in fixed:
        return [run.topology.cp]
    if not all(layer.is_built_in or layer.spec.tokenwise for layer in run.layers):
        return [1]
    length = run.config.batch.seq_length
    return [1, *(n for n in range(2, length // _LEAST_POSITIONS + 1) if length % (2 * n) == 0)]


def _folds(run: Workload, dense: Topology, fixed: Fixed) -> Iterator[Topology]:
    """Each EP size that divides the experts and a stage, with whole experts or TP's parts."""
    experts = run.config.model.experts
    tensors: list[int | None] = [None, 1] if experts and dense.tp > 1 else [None]
    if "expert_tensor_parallel_size" in fixed:
        tensors = [run.topology.expert_tp]
    for tensor in tensors:
        if dense.tp % (tensor or 1):
            continue
        ranks = dense.size // dense.pp // (tensor or dense.tp)
        sizes = _divisors(math.gcd(experts or 1, ranks))
        if "expert_model_parallel_size" in fixed:
            sizes = [run.topology.ep] * (ranks % run.topology.ep == 0)
        yield from (dataclasses.replace(dense, ep=size, expert_tp=tensor) for size in sizes)


def _divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]
