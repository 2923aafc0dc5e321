"""Tries the layouts of a run on a number of ranks, and keeps those that fit."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import NamedTuple

from megatron.config.errors import UserError
from megatron.config.parallel import ComputeConfig, ParallelConfig, ScheduleName, ZeroStage
from megatron.config.plan import CUTS, MOST_RANKS, RECOMPUTATION, ZERO
from megatron.config.topology import Topology
from megatron.planner.memory import eager_memory, peak_on_device
from megatron.planner.model_state import resident_state
from megatron.planner.speed import step_seconds
from megatron.planner.steady_state import least_bubble
from megatron.planner.workload import Workload

_MICRO_BATCH_SIZES = 1, 2, 4, 8, 16, 32, 64
_INTERLEAVED_CHUNKS = 2, 3, 4
_MOST_STAGES = 256

#: The names of the flags that a search must leave as they are.
Fixed = frozenset[str]


class Candidate(NamedTuple):
    """A layout that fits, with its memory and the time of its step."""

    work: Workload
    #: On the fullest device.
    peak: int
    seconds: float


def search(
    run: Workload, world_size: int, budget: float, count: int = 1, fixed: Fixed = frozenset()
) -> list[Candidate]:
    """The fastest few, in order. `budget` is in bytes a device.

    `run` may have any layout. Only its `fixed` flags are kept.
    """
    return search_among(run, topologies(run, world_size, fixed), budget, count, fixed)


def search_among(
    run: Workload, meshes: Iterable[Topology], budget: float, count: int, fixed: Fixed
) -> list[Candidate]:
    """Like `search`, on some of the `topologies`."""
    given = run.config.parallel
    hopefuls = [
        Candidate(work, peak, step_seconds(work, idle=least_bubble))
        for topology in meshes
        for pipeline in _pipelines(run, topology, fixed)
        if _least_peak(pipeline, fixed) <= budget
        for sharded in _zero_stages(pipeline, given, fixed)
        if _fits_host(sharded)
        for work, peak in _micro_batches(sharded, budget, fixed)
    ]
    # Playing a long pipeline's schedule takes time, so it is left for those that could win.
    by_time = attrgetter("seconds", "peak")
    best: list[Candidate] = []
    for hopeful in sorted(hopefuls, key=by_time):
        if len(best) == count and hopeful.seconds > best[-1].seconds:
            break
        timed = hopeful._replace(seconds=step_seconds(hopeful.work))
        best = sorted([*best, timed], key=by_time)[:count]
    return best


def search_larger(run: Workload, world_size: int, budget: float) -> Candidate | None:
    """The fastest layout on the first of twice, four times, ... as many ranks that has one."""
    cluster = run.cluster
    if not cluster.is_cpu:  # a larger job would use all of a node's GPUs
        cluster = dataclasses.replace(cluster, ranks_per_node=cluster.devices_per_node)
    run = dataclasses.replace(run, cluster=cluster)
    # An odd factor may be what no layout divides.
    context = run.topology.cp
    size = context << (max(1, world_size // context).bit_length() - 1)
    while (size := 2 * size) <= MOST_RANKS:
        if found := search(run, size, budget):
            return found[0]
    return None


def topologies(run: Workload, world_size: int, fixed: Fixed) -> Iterator[Topology]:
    """Each TP size within a node, with each PP size whose replicas can share the batch."""
    tensors = _divisors(min(world_size, run.cluster.ranks_per_node))
    pipes = [*range(1, min(_MOST_STAGES, len(run.layers)) + 1)]
    if "tensor_model_parallel_size" in fixed:
        tensors = [run.topology.tp]
    if "pipeline_model_parallel_size" in fixed:
        pipes = [run.config.parallel.pipeline_model_parallel_size]
    least = _micro_batch_sizes(run, fixed)[0]
    for tensor, pipe in itertools.product(tensors, pipes):
        data, left_over = divmod(world_size, tensor * run.topology.cp * pipe)
        if not left_over and _divides_batch(run, least, data):
            yield Topology(dp=data, cp=run.topology.cp, tp=tensor, pp=pipe)


def _pipelines(run: Workload, topology: Topology, fixed: Fixed) -> Iterator[Workload]:
    """Each schedule and cut, under ZeRO-3 and with sequence parallelism, which only saves."""
    config, given, blocks = run.config, run.config.parallel, run.config.model.num_layers
    held = config.batch.seq_length // topology.cp
    is_split = topology.tp > 1 and held % topology.tp == 0 and not config.decodes
    ranks = ParallelConfig(
        tensor_model_parallel_size=topology.tp,
        context_parallel_size=topology.cp,
        cp_comm_type=given.cp_comm_type,
        pipeline_model_parallel_size=topology.pp,
        sequence_parallel=given.sequence_parallel if "sequence_parallel" in fixed else is_split,
        pp_partition_method=given.pp_partition_method,
        zero_stage=3,
    )
    for parallel in _cuts(ranks, blocks) if fixed.isdisjoint(CUTS) else _as_cut(ranks, given):
        try:
            work = _changed(run, parallel=parallel)
            layout = run.layout.under(parallel, blocks)
            work = dataclasses.replace(work, topology=topology, layout=layout)
            _ = work.layers
        except (UserError, AssertionError):  # The layers, the heads or a weight do not divide.
            continue
        yield work


def _least_peak(pipeline: Workload, fixed: Fixed) -> int:
    """A bound on all that is tried with a pipeline: ZeRO-3's state, without its buffers."""
    config, least = pipeline.config, _micro_batch_sizes(pipeline, fixed)[0]
    lean = _changed(
        pipeline,
        parallel=dataclasses.replace(config.parallel, zero_stage=1),
        batch=dataclasses.replace(config.batch, micro_batch_size=least),
        compute=_recomputations(pipeline, fixed)[-1],
    )
    states = (resident_state(layers, pipeline) for layers in pipeline.ranks)
    peaks = [
        weights + gradients + optimizer * (not config.offloads) + rest.activations + rest.workspace
        for (weights, gradients, optimizer), rest in zip(states, eager_memory(lean), strict=True)
    ]
    return pipeline.cluster.fullest_device(peaks, pipeline.topology)


def _fits_host(work: Workload) -> bool:
    """Whether each node has room for the optimizer's state, if that is offloaded."""
    if not work.config.offloads:
        return True
    offloaded = [resident_state(layers, work).optimizer for layers in work.ranks]
    return work.cluster.fullest_node(offloaded, work.topology) <= work.cluster.host_memory


def _cuts(ranks: ParallelConfig, blocks: int) -> Iterator[ParallelConfig]:
    """Each schedule, also with the loss or both ends counted as blocks if that evens its stages."""
    pipe = ranks.pipeline_model_parallel_size
    for schedule, stages in _schedules(pipe):
        missing, interleaves = -blocks % stages, schedule == "interleaved"
        counts = [0] if missing == 0 or not interleaves else []
        if missing in (1, 2) and not ranks.is_set("pp_partition_method"):
            counts.append(missing)
        for ends in counts:
            size = (blocks + ends) // stages
            yield dataclasses.replace(
                ranks,
                pipeline_schedule=schedule,
                num_layers_per_virtual_pipeline_stage=size if interleaves else None,
                account_for_loss_in_pipeline_split=ends > 0,
                account_for_embedding_in_pipeline_split=ends > 1,
            )


def _as_cut(ranks: ParallelConfig, given: ParallelConfig) -> Iterator[ParallelConfig]:
    """The user's own schedule and stages, if they can apply to this many ranks."""
    with contextlib.suppress(UserError):
        yield dataclasses.replace(ranks, **{name: getattr(given, name) for name in CUTS})


def _schedules(pipe: int) -> Iterator[tuple[ScheduleName, int]]:
    """The schedules to try, with their stages. 1F1B is as fast as GPipe and never holds more."""
    yield "1f1b", pipe
    if pipe == 1:
        return
    yield "zb-h1", pipe
    if 2 * pipe <= _MOST_STAGES:
        yield "zb-v", 2 * pipe
    for stages in (pipe * chunks for chunks in _INTERLEAVED_CHUNKS):
        if stages <= _MOST_STAGES:
            yield "interleaved", stages


def _zero_stages(work: Workload, given: ParallelConfig, fixed: Fixed) -> Iterator[Workload]:
    """The ZeRO stages to try. Stage 0 is left out: stage 1 sends no more."""
    useful: tuple[ZeroStage, ...] = (1, 2, 3) if work.topology.along("dp", "cp") > 1 else (1,)
    for stage in useful if fixed.isdisjoint(ZERO) else (given.zero_stage,):
        yield _changed(work, parallel=dataclasses.replace(work.config.parallel, zero_stage=stage))


def _micro_batches(work: Workload, budget: float, fixed: Fixed) -> Iterator[tuple[Workload, int]]:
    """Each size that fits, with the least recomputation that it needs."""
    config, recomputations = work.config, _recomputations(work, fixed)
    for size in _micro_batch_sizes(work, fixed):
        if not _divides_batch(work, size, work.topology.dp):
            return
        batch = dataclasses.replace(config.batch, micro_batch_size=size)
        while recomputations:
            tried = _changed(work, batch=batch, compute=recomputations[0])
            if (peak := peak_on_device(tried)) <= budget:
                yield tried, peak
                break
            del recomputations[0]  # no larger size can do with so little


def _micro_batch_sizes(work: Workload, fixed: Fixed) -> tuple[int, ...]:
    given = work.config.batch.micro_batch_size
    return (given,) if "micro_batch_size" in fixed else _MICRO_BATCH_SIZES


def _recomputations(work: Workload, fixed: Fixed) -> list[ComputeConfig]:
    """Those to try, from the fastest to the leanest."""
    if not fixed.isdisjoint(RECOMPUTATION):
        return [work.config.compute]
    none = dataclasses.replace(
        work.config.compute,
        checkpoint_activations=False,
        recompute_granularity=None,
        recompute_activations=False,
        recompute_method="uniform",
        checkpoint_num_layers=1,
    )
    selective = dataclasses.replace(none, recompute_activations=True)
    return [none, selective, dataclasses.replace(none, checkpoint_activations=True)]


def _divides_batch(work: Workload, micro_batch_size: int, data_size: int) -> bool:
    try:
        batch = dataclasses.replace(work.config.batch, micro_batch_size=micro_batch_size)
        batch.check_split(data_size)
        for step in batch.steps:
            batch.check_step(step.size, data_size)
    except UserError:
        return False
    return True


def _changed(work: Workload, **sections: object) -> Workload:
    config = dataclasses.replace(work.config, **sections)  # type: ignore[arg-type]
    return dataclasses.replace(work, config=config)


def _divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]
