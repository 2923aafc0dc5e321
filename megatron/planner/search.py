"""Tries the layouts of a run on a number of ranks, and keeps those that fit."""

import contextlib
import dataclasses
import heapq
import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from operator import attrgetter
from typing import NamedTuple

from megatron.config.errors import UserError
from megatron.config.parallel import ComputeConfig, ParallelConfig, ScheduleName, ZeroStage
from megatron.config.plan import CUTS, MOST_RANKS, RECOMPUTATION, ZERO
from megatron.config.topology import Topology
from megatron.planner.memory import eager_memory, peak_on_device
from megatron.planner.meshes import (
    MOST_STAGES,
    Fixed,
    comm_types,
    divides_batch,
    micro_batch_sizes,
    topologies,
)
from megatron.planner.model_state import offloaded_state, on_device, resident_state
from megatron.planner.rollouts import decoding_seconds
from megatron.planner.speed import least_step_seconds, step_seconds
from megatron.planner.steady_state import least_bubble
from megatron.planner.workload import Layers, Workload

_INTERLEAVED_CHUNKS = 2, 3, 4


class Candidate(NamedTuple):
    """A layout that fits, with its memory and the time of its step."""

    work: Workload
    #: On the fullest device.
    peak: int
    seconds: float


def search(run: Workload, world_size: int, budget: float, count: int = 1) -> list[Candidate]:
    """The fastest few, in order. `budget` is in bytes a device. `run` may have any layout."""
    return search_among(run, topologies(run, world_size, Fixed()), budget, count, Fixed())


def search_among(
    run: Workload, meshes: Iterable[Topology], budget: float, count: int, fixed: Fixed
) -> list[Candidate]:
    """Like `search`, on some of the `topologies`, and with `run`'s `fixed` flags kept.

    Each look at a layout costs more than the last, so it is left for those that could still win.
    The queue is in the order of a lower bound on the step's time.
    """
    given, arrivals = run.config.parallel, itertools.count()
    queue: list[tuple[float, int, int, partial[object]]] = []
    best: list[Candidate] = []

    def enqueue(seconds: float, peak: int, look: Callable[..., object], *at: object) -> None:
        heapq.heappush(queue, (seconds, peak, next(arrivals), partial(look, *at)))

    def cut(spread: Workload, busy: dict[int, float], decoding: float) -> None:
        for work in _pipelines(spread, given, fixed):
            idle = partial(least_bubble, work.layout.schedule, training=work.config.trains)
            enqueue(decoding + min(each * (1 + idle(n)) for n, each in busy.items()), 0, fit, work)

    def fit(pipeline: Workload) -> None:
        if _least_peak(pipeline, fixed) > budget:
            return
        for sharded in _zero_stages(pipeline, given, fixed):
            if _fits_state(sharded, budget):
                for work, peak in _micro_batches(sharded, budget, fixed):
                    enqueue(step_seconds(work, idle=least_bubble), peak, play, work, peak)

    def play(work: Workload, peak: int) -> None:
        seconds = step_seconds(work)
        enqueue(seconds, peak, best.append, Candidate(work, peak, seconds))

    for spread in (each for topology in meshes for each in _spreads(run, topology, fixed)):
        if _on_device(spread.layers, spread) <= budget * spread.topology.pp:
            busy = _busy_seconds(spread, fixed)
            decoding = decoding_seconds(spread) if run.config.rollouts else 0
            enqueue(decoding + min(busy.values()), 0, cut, spread, busy, decoding)
    while queue and len(best) < count:
        heapq.heappop(queue)[-1]()
    return sorted(best, key=attrgetter("seconds", "peak"))


def search_larger(run: Workload, world_size: int, budget: float) -> Candidate | None:
    """The fastest layout on the first of twice, four times, ... as many ranks that has one."""
    cluster = run.cluster
    if not cluster.is_cpu:  # a larger job would use all of a node's GPUs
        cluster = dataclasses.replace(cluster, ranks_per_node=cluster.devices_per_node)
    run = dataclasses.replace(run, cluster=cluster)
    # An odd factor may be what no layout divides.
    size = 1 << (world_size.bit_length() - 1)
    while (size := 2 * size) <= MOST_RANKS:
        if found := search(run, size, budget):
            return found[0]
    return None


def _spreads(run: Workload, topology: Topology, fixed: Fixed) -> Iterator[Workload]:
    """The run on a mesh, under ZeRO-3 and with sequence parallelism, which only saves.

    Its stages are yet to be cut.
    """
    config, given = run.config, run.config.parallel
    held = config.batch.seq_length // topology.cp
    is_split = topology.tp > 1 and held % topology.tp == 0 and not config.decodes
    for comm_type in comm_types(run, topology, fixed):
        ranks = ParallelConfig(
            tensor_model_parallel_size=topology.tp,
            context_parallel_size=topology.cp,
            cp_comm_type=comm_type,
            pipeline_model_parallel_size=topology.pp,
            expert_model_parallel_size=topology.ep,
            expert_tensor_parallel_size=topology.expert_tp,
            sequence_parallel=given.sequence_parallel if "sequence_parallel" in fixed else is_split,
            pp_partition_method=given.pp_partition_method,
            zero_stage=3,
        )
        try:
            work = _changed(run, parallel=ranks, compute=_recomputations(run, fixed)[0])
            work = dataclasses.replace(work, topology=topology)
            _ = [each.layers for each in work.models]
        except (UserError, AssertionError):  # The heads, the length or a weight do not divide.
            continue
        yield work


def _busy_seconds(spread: Workload, fixed: Fixed) -> dict[int, float]:
    """By the number of micro-batches, a bound on a step's time without its bubble."""
    sizes = micro_batch_sizes(spread, fixed)
    dividing = (size for size in sizes if divides_batch(spread, size, spread.topology.dp))
    works = (_with_micro_batch(spread, size) for size in dividing)
    return {work.micro_batches: least_step_seconds(work) for work in works}


def _pipelines(spread: Workload, given: ParallelConfig, fixed: Fixed) -> Iterator[Workload]:
    """Each schedule and cut."""
    ranks, blocks = spread.config.parallel, spread.config.model.num_layers
    for parallel in _cuts(ranks, blocks) if fixed.isdisjoint(CUTS) else _as_cut(ranks, given):
        try:
            layout = spread.layout.under(parallel, blocks)
            work = dataclasses.replace(_changed(spread, parallel=parallel), layout=layout)
            _ = work.models
        except (UserError, AssertionError):  # The layers do not divide.
            continue
        yield work


def _least_peak(pipeline: Workload, fixed: Fixed) -> int:
    """A bound on all that is tried with a pipeline: ZeRO-3's state, without its buffers."""
    config, least = pipeline.config, micro_batch_sizes(pipeline, fixed)[0]
    lean = _changed(
        pipeline,
        parallel=dataclasses.replace(config.parallel, zero_stage=1),
        batch=dataclasses.replace(config.batch, micro_batch_size=least),
        compute=_recomputations(pipeline, fixed)[-1],
    )
    peaks = [
        _on_device(layers, pipeline) + rest.activations + rest.workspace
        for layers, rest in zip(pipeline.ranks, eager_memory(lean, updates=False), strict=True)
    ]
    return pipeline.cluster.fullest_device(peaks, pipeline.topology)


def _on_device(layers: Layers, work: Workload) -> int:
    return sum(on_device(resident_state(layers, work), work))


def _fits_state(work: Workload, budget: float) -> bool:
    """Whether each device has room for its state, and each node for what is offloaded."""
    if any(_on_device(layers, work) > budget for layers in set(work.ranks)):
        return False
    if not any(offloaded := offloaded_state(work)):
        return True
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
    if 2 * pipe <= MOST_STAGES:
        yield "zb-v", 2 * pipe
    for stages in (pipe * chunks for chunks in _INTERLEAVED_CHUNKS):
        if stages <= MOST_STAGES:
            yield "interleaved", stages


def _zero_stages(work: Workload, given: ParallelConfig, fixed: Fixed) -> Iterator[Workload]:
    """The ZeRO stages to try. Stage 0 is left out: stage 1 sends no more."""
    useful: tuple[ZeroStage, ...] = (1, 2, 3) if work.has_replicas else (1,)
    for stage in useful if fixed.isdisjoint(ZERO) else (given.zero_stage,):
        yield _changed(work, parallel=dataclasses.replace(work.config.parallel, zero_stage=stage))


def _micro_batches(work: Workload, budget: float, fixed: Fixed) -> Iterator[tuple[Workload, int]]:
    """Each size that fits, with the least recomputation that it needs."""
    config, recomputations = work.config, _recomputations(work, fixed)
    for size in micro_batch_sizes(work, fixed):
        if not divides_batch(work, size, work.topology.dp):
            return
        batch = dataclasses.replace(config.batch, micro_batch_size=size)
        while recomputations:
            tried = _changed(work, batch=batch, compute=recomputations[0])
            if (peak := peak_on_device(tried)) <= budget:
                yield tried, peak
                break
            del recomputations[0]  # no larger size can do with so little


def _with_micro_batch(work: Workload, size: int) -> Workload:
    return _changed(work, batch=dataclasses.replace(work.config.batch, micro_batch_size=size))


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


def _changed(work: Workload, **sections: object) -> Workload:
    config = dataclasses.replace(work.config, **sections)  # type: ignore[arg-type]
    return dataclasses.replace(work, config=config)
