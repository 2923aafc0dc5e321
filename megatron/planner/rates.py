"""How fast a card multiplies, copies and sends, and how fast its host issues the work."""

from typing import NamedTuple

from megatron.config.topology import Axis
from megatron.model.module import Collective
from megatron.planner.layers import Layer
from megatron.planner.workload import Workload

#: The share of its data-sheet rate that a large product, a copy or a message reaches.
_EFFICIENCY = 0.7
#: A product with a side of this length reaches half of that.
_HALF_SPEED_SIDE = 128
#: How much of a message is hidden, of what could be, by the arithmetic beside it.
_OVERLAP = 0.7


class PassSeconds(NamedTuple):
    """The time of the two passes through one layer."""

    forward: float
    backward: float


# The host's, from `python -m benchmarks.host_time` on an EPYC with AVX2.
_EAGER = PassSeconds(5.1e-4, 7.8e-4)
_TENSOR_PARALLEL = PassSeconds(1.1e-3, 1.5e-3)
_REPLAYED = PassSeconds(7e-6, 1.1e-5)
_TENSOR_PARALLEL_REPLAYED = PassSeconds(1.8e-4, 2.5e-4)
# What each of these adds to an eager block on the null GPU.
_EXPERTS = PassSeconds(1e-3, 5.4e-4)
_EXPERT_PARALLEL = PassSeconds(3.3e-4, 1.2e-4)
_CONTEXT_PARALLEL = PassSeconds(3e-4, 4e-4)
_FP8 = PassSeconds(3e-4, 7e-4)
#: From the host's read of the experts' counts until it has issued their first product.
_STALL = 3.3e-4


def product_rate(work: Workload, rows: float, width: float, precision: str | None = None) -> float:
    """In FLOPs a second, for products with so many rows and such a narrow side.

    They are in the run's precision, unless another is given.
    """
    card = work.cluster.card
    slower = card.slowdown(precision or work.config.precision.name, work.config.compute.tf32)
    fill = rows / (rows + _HALF_SPEED_SIDE) * width / (width + _HALF_SPEED_SIDE)
    return fill * (card.measured_tflops or _EFFICIENCY * card.tflops) * 1e12 / slower


def memory_rate(work: Workload) -> float:
    card = work.cluster.card
    return (card.measured_bandwidth or _EFFICIENCY * card.bandwidth) * 1e9


def collective_seconds(collective: Collective, work: Workload) -> float:
    if collective.kind == "all-to-all":
        return collective.size * all_to_all_seconds(work, collective.axis)
    rounds = 2 if collective.kind == "all-reduce" else 1
    return rounds * collective.size * ring_seconds(work, collective.axis)


def ring_seconds(work: Workload, *axes: Axis) -> float:
    """A byte's time round adjacent axes. A ring leaves a node through all its ranks there."""
    card, (size, local) = work.cluster.card, _group(work, *axes)
    rate = card.link if size == local else min(card.link, local * card.network)
    return (size - 1) / size * _a_byte(rate)


def hop_seconds(work: Workload) -> float:
    """A byte's time to the next stage."""
    card, on_one_node = work.cluster.card, work.topology.size <= work.cluster.ranks_per_node
    return _a_byte(card.link if on_one_node else card.network)


def exposed(messages: float, beside: float) -> float:
    """The seconds of some messages that the arithmetic beside them does not hide."""
    return messages - _OVERLAP * min(messages, beside)


def host_seconds(layer: Layer, work: Workload, replays: bool) -> PassSeconds:
    """The host's time to issue a layer, from CUDA graphs if it `replays`."""
    topology, has_experts = work.topology, layer.expert_flops > 0
    if replays:
        parts = [_TENSOR_PARALLEL_REPLAYED if topology.tp > 1 else _REPLAYED]
    else:
        parts = [_TENSOR_PARALLEL if topology.tp > 1 else _EAGER]
        parts += [_EXPERTS] * has_experts + [_EXPERT_PARALLEL] * (has_experts and topology.ep > 1)
        parts += [_CONTEXT_PARALLEL] * (topology.cp > 1) + [_FP8] * bool(layer.fp8)
    slowdown = _host_slowdown(work)
    return PassSeconds(*(slowdown * sum(each) for each in zip(*parts, strict=True)))


def stall_seconds(layer: Layer, work: Workload) -> float:
    """The device's idle time in a forward pass. Under EP its queue empties once."""
    return _STALL * _host_slowdown(work) if layer.expert_flops and work.topology.ep > 1 else 0


def all_to_all_seconds(work: Workload, *axes: Axis) -> float:
    """A byte's time. Unlike in a ring, each rank sends to other nodes by its own link."""
    card, (size, local) = work.cluster.card, _group(work, *axes)
    return max((local - 1) * _a_byte(card.link), (size - local) * _a_byte(card.network)) / size


def _group(work: Workload, *axes: Axis) -> tuple[int, int]:
    """The ranks along these axes, and how many of them share a node."""
    size, stride = work.topology.along(*axes), work.topology.stride(axes[-1])
    return size, min(size, max(1, work.cluster.ranks_per_node // stride))


def _a_byte(gigabytes_a_second: float) -> float:
    return 1 / (_EFFICIENCY * gigabytes_a_second * 1e9)


def _host_slowdown(work: Workload) -> float:
    """A host that `megatron doctor` has measured is slower or faster by one factor."""
    return (work.cluster.card.measured_block_seconds or sum(_EAGER)) / sum(_EAGER)
