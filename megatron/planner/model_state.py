"""The bytes of weights, gradients and optimizer state, under each stage of ZeRO."""

from collections.abc import Iterable
from typing import NamedTuple

from megatron.optim.rules import AdamW, Sgd
from megatron.planner.layers import Layer, once_each
from megatron.planner.workload import Layers, Workload


class StateBytes(NamedTuple):
    weights: int
    gradients: int
    #: Master weights and moments.
    optimizer: int


def resident_state(layers: Iterable[Layer], work: Workload) -> StateBytes:
    """What a rank with these layers holds between steps."""
    config, replicas = work.config.optimizer, work.topology.dp
    moments = (Sgd if config.optimizer == "sgd" else AdamW).moments
    has_master = work.value_bytes < 4 or config.optimizer_cpu_offload
    weights = gradients = optimizer = 0
    for share in once_each(share for layer in layers for share in layer.shares):
        stage = min(work.zero_stage, 1) if share.is_vector else work.zero_stage
        whole, shard = share.elements, share.elements // replicas
        weights += (shard if stage == 3 else whole) * work.value_bytes
        if share.trainable:
            gradient_bytes = 4 if share.is_vector else work.gradient_bytes
            gradients += (shard if stage >= 2 else whole) * gradient_bytes
            optimizer += (shard if stage else whole) * 4 * (len(moments) + has_master)
    return StateBytes(weights, gradients, optimizer)


def late_gradients(layers: Iterable[Layer], work: Workload) -> int:
    """Of `resident_state`, what these layers take only once backward has reached them."""
    if work.zero_stage >= 2 or not work.layout.schedule.is_one_round_trip(work.micro_batches):
        return 0
    matrices = once_each(share for layer in layers for share in layer.matrices)
    return sum(each.elements for each in matrices if each.trainable) * work.gradient_bytes


def gathered_weights(layers: Layers, work: Workload) -> int:
    """What stage 3 adds while these layers are in use or on their way."""
    if work.zero_stage < 3:
        return 0
    matrices = once_each(share for layer in layers for share in layer.matrices)
    return sum(share.elements for share in matrices) * work.value_bytes


def unreduced_gradients(layers: Layers, previous: Layer, work: Workload) -> int:
    """What stages 2 and 3 add while these layers accumulate and the last bucket still travels."""
    if work.zero_stage < 2:
        return 0
    matrices = [*previous.matrices[-1:], *(share for layer in layers for share in layer.matrices)]
    return (
        sum(each.elements for each in once_each(matrices) if each.trainable) * work.gradient_bytes
    )
