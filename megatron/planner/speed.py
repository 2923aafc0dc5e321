"""The time of a step, from the card's rates. No constant here has been fitted to a run."""

from collections import Counter
from collections.abc import Callable
from functools import cache, partial
from statistics import fmean

from megatron.pipeline.schedules import Schedule
from megatron.pipeline.stage import cut_segments
from megatron.planner.layers import Layer, counted_shares
from megatron.planner.memory import graph_obstacle
from megatron.planner.model_state import resident_state
from megatron.planner.muon import muon_seconds
from megatron.planner.rates import (
    PassSeconds,
    collective_seconds,
    exposed,
    hop_seconds,
    host_seconds,
    memory_rate,
    product_rate,
    ring_seconds,
    stall_seconds,
)
from megatron.planner.rollouts import rollout_seconds
from megatron.planner.steady_state import bubble
from megatron.planner.workload import Layers, Workload

#: In bytes a second, for an offloaded update and its copies.
_HOST_RATE = 15e9

Idle = Callable[[Schedule, int, bool], float]


def step_seconds(work: Workload, idle: Idle = bubble) -> float:
    """An iteration's time, with all its models."""
    passes = sum(count * _model_seconds(each, idle) for each, count in _turns(work))
    return passes + (rollout_seconds(work) if work.config.rollouts else 0)


def _turns(work: Workload) -> list[tuple[Workload, int]]:
    """The global batches of each model in an iteration. Each scores all rollouts once."""
    if not (rollouts := work.config.rollouts):
        return [(each, 1) for each in work.models]
    updates = rollouts.batches * rollouts.epochs
    scoring = [(each.frozen, rollouts.batches) for each in work.models]
    return scoring + [(each, updates) for each in work.models if each.config.trains]


def _model_seconds(work: Workload, idle: Idle) -> float:
    """One global batch. The slowest rank sets the pace, and the bubble passes at the mean one's."""
    count, schedule = work.micro_batches, work.layout.schedule
    of_layer = cache(partial(_layer_seconds, work=work, replays=not graph_obstacle(work)))
    of_stage = cache(partial(_stage_seconds, work=work, of_layer=of_layer))
    computing = [0.0] * schedule.ranks
    for stage, layers in enumerate(work.stages):
        computing[schedule.rank_of(stage)] += of_stage(layers)
    of_rank = cache(partial(_rank_seconds, work=work))
    paces, tails = zip(*map(of_rank, work.ranks, computing), strict=True)
    return count * (max(paces) + idle(schedule, count, work.config.trains) * fmean(paces)) + max(
        tails
    )


def least_step_seconds(work: Workload) -> float:
    """A lower bound on a step's passes under any schedule, ZeRO stage or more recomputation."""
    return sum(count * _least_model_seconds(each) for each, count in _turns(work))


def _least_model_seconds(work: Workload) -> float:
    replays, total = work.topology.along("cp", "ep") == 1, 0.0
    for layer, count in Counter(work.layers).items():
        forward, backward = _layer_seconds(layer, work, replays)
        total += count * (forward + backward * work.config.trains)
    return work.micro_batches * total / work.topology.pp


def model_flops_utilization(work: Workload, seconds: float) -> float:
    """The MFU as the training log has it: without recomputation, and of the 16-bit peak."""
    batch = work.config.batch
    per_token = sum(layer.flops for layer in work.layers) * (3 if work.config.trains else 1)
    peak = work.cluster.card.tflops * 1e12 * work.topology.size
    return per_token * batch.full_size * batch.seq_length / seconds / peak


def _rank_seconds(layers: Layers, computing: float, work: Workload) -> tuple[float, float]:
    """A rank's time for each micro-batch and once a step, with what ZeRO sends in each."""
    of_dense, of_experts = ring_seconds(work, "dp", "cp"), ring_seconds(work, "edp")
    stage, gather, scatter, casting = work.zero_stage, 0.0, 0.0, 0.0
    for share, count in counted_shares(layers).items():
        a_byte = count * (of_experts if share.is_of_experts else of_dense)
        gather += a_byte * work.weight_bytes(share)
        scatter += a_byte * work.gradient_bytes(share)
        # Each byte of a weight's casts is written from two that are read.
        casting += count * 3 * share.casts / memory_rate(work)
    if stage == 3:  # It casts at each gather.
        computing, casting = computing + (1 + work.config.trains) * casting, 0
    if not work.config.trains:
        onloaded = resident_state(layers, work).weights if work.config.offloads_weights else 0
        return computing + exposed(gather * (stage == 3), computing), onloaded / _HOST_RATE
    each_time = (0, 0, scatter, scatter + 2 * gather)[stage]
    once = (2 * scatter, scatter + gather, gather, 0)[stage]
    rate = _HOST_RATE if work.config.offloads else memory_rate(work)
    update = 2 * resident_state(layers, work).optimizer / rate + muon_seconds(layers, work)
    return computing + exposed(each_time, computing), exposed(once, computing) + update + casting


def _stage_seconds(
    layers: Layers, work: Workload, of_layer: Callable[[Layer], PassSeconds]
) -> float:
    """One micro-batch, forward and backward, and the messages to the neighbours."""
    seconds = 0.0
    for cut, recomputes in cut_segments(
        [each.spec.recomputable for each in layers], work.config.compute
    ):
        for forward, backward in map(of_layer, layers[cut]):
            seconds += forward + (recomputes * forward + backward) * work.config.trains
    if work.topology.pp > 1:
        seconds += (1 + work.config.trains) * work.residual_bytes * hop_seconds(work)
    return seconds


def _layer_seconds(layer: Layer, work: Workload, replays: bool) -> PassSeconds:
    """The slower of the device and the host sets the pace."""
    device, host = _device_seconds(layer, work), host_seconds(layer, work, replays)
    forward, backward = map(max, device, host)
    return PassSeconds(forward + stall_seconds(layer, work), backward)


def _device_seconds(layer: Layer, work: Workload) -> PassSeconds:
    """Products, passes over memory, and the messages inside the layer."""
    load, hidden, rate = work.load, work.layout.model.hidden_size, memory_rate(work)
    is_shared_out = layer.expert_flops or any(share.ways > 1 for share in layer.matrices)
    ways = work.topology.tp if is_shared_out else 1
    a_flop = load.tokens / ways / product_rate(work, load.tokens, hidden / ways)
    products = (layer.flops - layer.expert_flops) * a_flop + _expert_seconds(layer, work)
    held = work.footprint(layer)
    # What is kept was written once and read once, and so was each branch's result.
    traffic = 2 * (held.kept + held.recomputed + 2 * work.residual_bytes) / rate
    again = 2 * held.recomputed / rate + layer.recomputed_flops(load.seq_length) * a_flop
    accumulation = 2 * sum(map(work.gradient_bytes, layer.shares)) / rate
    forward, backward, beside_products = products + traffic, 2 * (products + traffic), 0.0
    if layer.fp8:
        saved = a_flop * (1 - 1 / work.cluster.card.fp8_speedup)
        forward_casts, backward_casts = layer.fp8.traffic(load)
        forward += forward_casts / rate - saved * layer.fp8.flops
        backward += backward_casts / rate - saved * (
            layer.fp8.flops + layer.fp8.weight_gradient_flops
        )
        products -= saved * layer.fp8.weight_gradient_flops
    for each in layer.collectives(load):
        if each.during == "F":
            forward += collective_seconds(each, work)
        elif each.kind == "all-to-all":  # The next product needs what it brings.
            backward += collective_seconds(each, work)
        else:
            beside_products += collective_seconds(each, work)
    return PassSeconds(
        forward, backward + again + accumulation + exposed(beside_products, products)
    )


def _expert_seconds(layer: Layer, work: Workload) -> float:
    """The busiest rank's products, which all wait for. Each has only one expert's rows."""
    if not layer.expert_flops:
        return 0
    model, topology = work.config.model, work.topology
    tokens = work.load.expert_load * work.load.tokens / topology.tp
    rows = tokens * topology.along("ep", "etp") * model.moe_router_topk / model.experts
    width = min(model.hidden_size, model.expert_size / topology.etp)
    return layer.expert_flops * tokens / product_rate(work, rows, width)
