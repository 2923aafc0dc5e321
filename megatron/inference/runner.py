"""What generation and scoring need of the floor above."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from megatron.inference.graphs import DecodeGraphs
from megatron.model.batch import MicroBatch
from megatron.parallel.world import World
from megatron.pipeline.loss import Readout


class Runner(Protocol):
    world: World
    decode_graphs: DecodeGraphs

    def outputs(self, batches: Sequence[MicroBatch], readout: Readout) -> list[Tensor]:
        """Forward, without dropout. Ranks that do not hold the last layer get an empty list."""


def shared(outputs: list[Tensor], zeros: Tensor, world: World) -> Tensor:
    """What one rank of the last stage has made, on all the ranks of its replica."""
    own = zeros.copy_(outputs[0]) if outputs and world.tp_group.rank == 0 else zeros
    return world.pp_group.all_reduce(world.tp_group.all_reduce(own))
