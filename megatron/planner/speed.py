"""The time of a step, from the card's rates. No constant here has been fitted to a real GPU."""

from collections.abc import Callable
from functools import cache, partial
from statistics import fmean
from typing import NamedTuple

from megatron.model.block import Block
from megatron.pipeline.schedules import Schedule
from megatron.pipeline.stage import cut_segments
from megatron.planner.activations import footprint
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
    """To issue the passes through one block."""

    forward: float
    backward: float


# From `python -m benchmarks.host_time`, as in docs/performance.md.
_EAGER = _HostSeconds(5.1e-4, 7.8e-4)
_TENSOR_PARALLEL = _HostSeconds(1.1e-3, 1.5e-3)
_REPLAYED = _HostSeconds(7e-6, 1.1e-5)
_TENSOR_PARALLEL_REPLAYED = _HostSeconds(1.8e-4, 2.5e-4)


def step_seconds(work: Workload, idle: Callable[[Schedule, int, bool], float] = bubble) -> float:
    """The slowest rank sets the pace, and the pipeline fills and drains at the mean one's."""
    count, schedule = work.micro_batches, work.layout.schedule
    of_stage = cache(partial(_stage_seconds, work=work, host=_host_seconds(work)))
    computing = [0.0] * schedule.ranks
    for stage, layers in enumerate(work.stages):
        computing[schedule.rank_of(stage)] += of_stage(layers)
    of_rank = cache(partial(_rank_seconds, work=work))
    paces, tails = zip(*map(of_rank, work.ranks, computing), strict=True)
    return count * (max(paces) + idle(schedule, count, work.trains) * fmean(paces)) + max(tails)


def model_flops_utilization(work: Workload, seconds: float) -> float:
    """As the training log's MFU: without recomputation, and of the 16-bit peak."""
    batch = work.config.batch
    per_token = sum(layer.flops for layer in work.layers) * (3 if work.trains else 1)
    peak = work.cluster.card.tflops * 1e12 * work.topology.size
    return per_token * batch.full_size * batch.seq_length / seconds / peak


def _rank_seconds(layers: Layers, computing: float, work: Workload) -> tuple[float, float]:
    """For each micro-batch and once a step, with what ZeRO sends in each."""
    replicas, stage = work.topology.dp, work.zero_stage
    shares = once_each(share for layer in layers for share in layer.shares)
    a_byte = (replicas - 1) / replicas / _ring_rate(work, replicas, stride=work.topology.tp)
    gather = a_byte * work.value_bytes * sum(each.elements for each in shares)
    scatter = a_byte * work.gradient_bytes * sum(e.elements for e in shares if e.trainable)
    if not work.trains:
        return computing + _exposed(gather * (stage == 3), computing), 0
    each_time = (0, 0, scatter, scatter + 2 * gather)[stage]
    once = (2 * scatter, scatter + gather, gather, 0)[stage]
    offloads = work.config.optimizer.optimizer_cpu_offload
    rate = _HOST_RATE if offloads else _memory_rate(work)
    update = 2 * resident_state(layers, work).optimizer / rate
    return computing + _exposed(each_time, computing), _exposed(once, computing) + update


def _stage_seconds(layers: Layers, work: Workload, host: _HostSeconds) -> float:
    """One micro-batch, forward and backward, and the messages to the neighbours."""
    of_layer = {layer: _layer_seconds(layer, work) for layer in set(layers)}
    seconds = 0.0
    for cut, recomputes in cut_segments(
        [each.recomputable for each in layers], work.config.compute
    ):
        for forward, backward in map(of_layer.__getitem__, layers[cut]):
            there, back = max(forward, host.forward), max(backward, host.backward)
            seconds += there + (recomputes * there + back) * work.trains
    if work.topology.pp > 1:
        card, on_one_node = work.cluster.card, work.topology.size <= work.cluster.ranks_per_node
        rate = _EFFICIENCY * 1e9 * (card.link if on_one_node else card.network)
        seconds += (1 + work.trains) * work.stream_bytes / rate
    return seconds


def _layer_seconds(layer: Layer, work: Workload) -> tuple[float, float]:
    """The device's forward and backward: products, passes over memory, and TP's sums."""
    tensor, hidden = work.topology.tp, work.layout.model.hidden_size
    is_split = any(not share.is_replicated for share in layer.matrices)
    ways = tensor if is_split else 1
    products = layer.flops * work.tokens / ways / _product_rate(work, hidden / ways)
    # What is kept was written once and read once, and so was each branch's result.
    held = footprint(layer, work)
    traffic = 2 * (held.kept + held.remade + 2 * work.stream_bytes) / _memory_rate(work)
    remaking = 2 * held.remade / _memory_rate(work)
    if layer.module is Block and work.config.compute.recompute_attention:
        core = work.config.model.attention_flops(work.config.batch.seq_length)
        remaking += products * core / layer.flops
    trained = sum(share.elements for share in layer.shares if share.trainable)
    accumulation = 2 * trained * work.gradient_bytes / _memory_rate(work)

    sent = 2 * (tensor - 1) / tensor * work.tokens * hidden * work.value_bytes
    sums = (2 if layer.module is Block else is_split) * sent / _ring_rate(work, tensor, stride=1)
    # Sequence parallelism gathers each linear's input a second time.
    backward_sums = sums * (1.5 if work.config.parallel.splits_sequence else 1)
    backward = (
        2 * (products + traffic) + remaking + accumulation + _exposed(backward_sums, products)
    )
    return products + traffic + sums, backward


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
    fill = work.tokens / (work.tokens + _HALF_SPEED_SIDE) * width / (width + _HALF_SPEED_SIDE)
    card = work.cluster.card
    return fill * (card.measured_tflops or _EFFICIENCY * card.tflops) * 1e12 / slower


def _memory_rate(work: Workload) -> float:
    card = work.cluster.card
    return (card.measured_bandwidth or _EFFICIENCY * card.bandwidth) * 1e9


def _ring_rate(work: Workload, size: int, stride: int) -> float:
    """For a group of ranks `stride` apart. A ring leaves a node through all its members there."""
    card, neighbours = work.cluster.card, max(1, work.cluster.ranks_per_node // stride)
    rate = card.link if size <= neighbours else min(card.link, neighbours * card.network)
    return _EFFICIENCY * rate * 1e9
