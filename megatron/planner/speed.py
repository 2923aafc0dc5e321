"""The time of a step, from the card's rates. No constant here has been fitted to a real GPU."""

from collections.abc import Callable
from functools import cache, partial
from statistics import fmean
from typing import NamedTuple

from megatron.config.topology import Axis
from megatron.model.module import Collective
from megatron.pipeline.schedules import Schedule
from megatron.pipeline.stage import cut_segments
from megatron.planner.layers import Layer, once_each
from megatron.planner.memory import graph_obstacle
from megatron.planner.model_state import resident_state
from megatron.planner.steady_state import bubble
from megatron.planner.workload import Layers, Workload

#: The share of its data-sheet rate that a large product, a copy or a message reaches.
_EFFICIENCY = 0.7
#: A product with a side of this length reaches half of that.
_HALF_SPEED_SIDE = 128
#: How much of a message is hidden, of what could be, by the arithmetic beside it.
_OVERLAP = 0.7
#: In bytes a second, for an offloaded update and its copies.
_HOST_RATE = 15e9


class _HostSeconds(NamedTuple):
    """The host's time to issue the passes through one block."""

    forward: float
    backward: float


# From `python -m benchmarks.host_time`, as in docs/performance.md.
_EAGER = _HostSeconds(5.1e-4, 7.8e-4)
_TENSOR_PARALLEL = _HostSeconds(1.1e-3, 1.5e-3)
_REPLAYED = _HostSeconds(7e-6, 1.1e-5)
_TENSOR_PARALLEL_REPLAYED = _HostSeconds(1.8e-4, 2.5e-4)


def step_seconds(work: Workload, idle: Callable[[Schedule, int, bool], float] = bubble) -> float:
    """A step's time. The slowest rank sets the pace, and the bubble passes at the mean one's."""
    count, schedule = work.micro_batches, work.layout.schedule
    of_stage = cache(partial(_stage_seconds, work=work, host=_host_seconds(work)))
    computing = [0.0] * schedule.ranks
    for stage, layers in enumerate(work.stages):
        computing[schedule.rank_of(stage)] += of_stage(layers)
    of_rank = cache(partial(_rank_seconds, work=work))
    paces, tails = zip(*map(of_rank, work.ranks, computing), strict=True)
    return count * (max(paces) + idle(schedule, count, work.config.trains) * fmean(paces)) + max(
        tails
    )


def model_flops_utilization(work: Workload, seconds: float) -> float:
    """The MFU as the training log has it: without recomputation, and of the 16-bit peak."""
    batch = work.config.batch
    per_token = sum(layer.flops for layer in work.layers) * (3 if work.config.trains else 1)
    peak = work.cluster.card.tflops * 1e12 * work.topology.size
    return per_token * batch.full_size * batch.seq_length / seconds / peak


def _rank_seconds(layers: Layers, computing: float, work: Workload) -> tuple[float, float]:
    """A rank's time for each micro-batch and once a step, with what ZeRO sends in each."""
    stage = work.zero_stage
    shares = once_each(share for layer in layers for share in layer.shares)
    a_byte = _ring_seconds(work, "dp")
    gather = a_byte * sum(map(work.weight_bytes, shares))
    scatter = a_byte * sum(map(work.gradient_bytes, shares))
    if not work.config.trains:
        return computing + _exposed(gather * (stage == 3), computing), 0
    each_time = (0, 0, scatter, scatter + 2 * gather)[stage]
    once = (2 * scatter, scatter + gather, gather, 0)[stage]
    rate = _HOST_RATE if work.config.offloads else _memory_rate(work)
    update = 2 * resident_state(layers, work).optimizer / rate
    return computing + _exposed(each_time, computing), _exposed(once, computing) + update


def _stage_seconds(layers: Layers, work: Workload, host: _HostSeconds) -> float:
    """One micro-batch, forward and backward, and the messages to the neighbours."""
    of_layer = {layer: _layer_seconds(layer, work) for layer in set(layers)}
    seconds = 0.0
    for cut, recomputes in cut_segments(
        [each.spec.recomputable for each in layers], work.config.compute
    ):
        for forward, backward in map(of_layer.__getitem__, layers[cut]):
            there, back = max(forward, host.forward), max(backward, host.backward)
            seconds += there + (recomputes * there + back) * work.config.trains
    if work.topology.pp > 1:
        card, on_one_node = work.cluster.card, work.topology.size <= work.cluster.ranks_per_node
        rate = _EFFICIENCY * 1e9 * (card.link if on_one_node else card.network)
        seconds += (1 + work.config.trains) * work.residual_bytes / rate
    return seconds


def _layer_seconds(layer: Layer, work: Workload) -> tuple[float, float]:
    """The device's forward and backward: products, passes over memory, and TP's sums."""
    load, hidden, memory_rate = work.load, work.layout.model.hidden_size, _memory_rate(work)
    ways = work.topology.tp if any(share.is_sharded for share in layer.matrices) else 1
    a_flop = load.tokens / ways / _product_rate(work, hidden / ways)
    products, held = layer.flops * a_flop, work.footprint(layer)
    # What is kept was written once and read once, and so was each branch's result.
    traffic = 2 * (held.kept + held.recomputed + 2 * work.residual_bytes) / memory_rate
    again = 2 * held.recomputed / memory_rate + layer.recomputed_flops(load.seq_length) * a_flop
    accumulation = 2 * sum(map(work.gradient_bytes, layer.shares)) / memory_rate
    messages = {"F": 0.0, "B": 0.0}
    for each in layer.collectives(load):
        messages[each.during] += _collective_seconds(each, work)
    backward = 2 * (products + traffic) + again + accumulation + _exposed(messages["B"], products)
    return products + traffic + messages["F"], backward


def _collective_seconds(collective: Collective, work: Workload) -> float:
    rounds = 2 if collective.kind == "all-reduce" else 1
    return rounds * collective.size * _ring_seconds(work, collective.axis)


def _host_seconds(work: Workload) -> _HostSeconds:
    """A host that `megatron doctor` has measured is slower or faster by one factor."""
    eager, replayed = _EAGER, _REPLAYED
    if work.topology.tp > 1:
        eager, replayed = _TENSOR_PARALLEL, _TENSOR_PARALLEL_REPLAYED
    forward, backward = eager if graph_obstacle(work) else replayed
    slowdown = (work.cluster.card.measured_block_seconds or sum(_EAGER)) / sum(_EAGER)
    return _HostSeconds(slowdown * forward, slowdown * backward)


def _exposed(messages: float, beside: float) -> float:
    return messages - _OVERLAP * min(messages, beside)


def _product_rate(work: Workload, width: float) -> float:
    slower = work.cluster.card.slowdown(work.config.precision.name, work.config.compute.tf32)
    fill = (
        work.load.tokens
        / (work.load.tokens + _HALF_SPEED_SIDE)
        * width
        / (width + _HALF_SPEED_SIDE)
    )
    card = work.cluster.card
    return fill * (card.measured_tflops or _EFFICIENCY * card.tflops) * 1e12 / slower


def _memory_rate(work: Workload) -> float:
    card = work.cluster.card
    return (card.measured_bandwidth or _EFFICIENCY * card.bandwidth) * 1e9


def _ring_seconds(work: Workload, axis: Axis) -> float:
    """A byte's time round one axis. A ring leaves a node through all its ranks there."""
    size, stride = work.topology.along(axis), work.topology.stride(axis)
    card, neighbours = work.cluster.card, max(1, work.cluster.ranks_per_node // stride)
    rate = card.link if size <= neighbours else min(card.link, neighbours * card.network)
    return (size - 1) / size / (_EFFICIENCY * rate * 1e9)
