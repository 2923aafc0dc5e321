"""The bytes of weights, gradients and optimizer state, under each stage of ZeRO."""

from collections.abc import Iterable
from typing import NamedTuple

from megatron.optim.rules import param_groups
from megatron.planner.layers import Layer, Share, once_each
from megatron.planner.workload import Layers, Workload


class StateBytes(NamedTuple):
    """What a rank holds between steps."""

    weights: int
    gradients: int
    #: Master weights, and the state of the update rules.
    optimizer: int


def resident_state(layers: Iterable[Layer], work: Workload) -> StateBytes:
    config, replicas = work.config.optimizer, work.topology.along("dp", "cp")
    groups = param_groups(config) if config else {}
    has_master = work.load.element_size < 4 or bool(config and config.optimizer_cpu_offload)
    weights = gradients = optimizer = 0
    for share in once_each(share for layer in layers for share in layer.shares):
        stage = share.kind.zero_stage(work.zero_stage)
        weights += work.weight_bytes(share) // (replicas if stage == 3 else 1)
        gradients += work.gradient_bytes(share) // (replicas if stage >= 2 else 1)
        if share.kind.trainable and (rule := groups[share.kind.role].rule):
            copies = len(rule.state) + has_master + (work.config.ema_decay is not None)
            optimizer += 4 * copies * share.elements // (replicas if stage else 1)
    return StateBytes(weights, gradients, optimizer)


def late_gradients(layers: Iterable[Layer], work: Workload) -> int:
    """The part of `resident_state` that these layers take only once backward has reached them."""
    if work.zero_stage >= 2 or not work.layout.schedule.is_one_round_trip(work.micro_batches):
        return 0
    return sum(map(work.gradient_bytes, _matrices(layers)))


def gathered_weights(layers: Layers, work: Workload) -> int:
    """What ZeRO-3 adds while these layers are in use or on their way."""
    return sum(map(work.weight_bytes, _matrices(layers))) if work.zero_stage == 3 else 0


def unreduced_gradients(layers: Layers, previous: Layer, work: Workload) -> int:
    """What ZeRO-2 and 3 add while these layers accumulate and the last bucket still travels."""
    if work.zero_stage < 2:
        return 0
    return sum(map(work.gradient_bytes, once_each([*previous.matrices[-1:], *_matrices(layers)])))


def _matrices(layers: Iterable[Layer]) -> list[Share]:
    return once_each(share for layer in layers for share in layer.matrices)
