"""Keeps replicas that share out experts in step while they generate.

Each of their forward passes is a collective, but each replica has prompts of its own, which end
when they will. One that is done must go on lending its experts to the others.
"""

import torch
from torch import Tensor

from megatron.engine.engine import Engine
from megatron.model.batch import MicroBatch
from megatron.pipeline.loss import Readout


class Lockstep:
    """An engine's forward passes, of which each replica may make any number before `end`."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._world = engine, engine.world
        topology = engine.world.topology
        # EP ranks that lie within a TP group belong to one replica.
        spans_replicas = topology.tp % (topology.ep * topology.etp) > 0
        self._is_needed = spans_replicas and engine.spec.config.model.experts > 0

    def outputs(self, batch: MicroBatch, readout: Readout) -> list[Tensor]:
        if self._is_needed:
            self._count_busy(True)
        return self._engine.outputs([batch], readout)

    def end(self) -> None:
        """Runs a pass of one token for each that the others still make. All replicas call it."""
        while self._is_needed and self._count_busy(False):
            zero = torch.zeros(1, 1, dtype=torch.int64, device=self._world.device)
            idle = MicroBatch(zero, zero, zero.float(), zero, None, 0)
            self._engine.outputs([idle], lambda head, x, batch: x)

    def _count_busy(self, is_busy: bool) -> Tensor:
        vote = torch.full((1,), int(is_busy), device=self._world.device)
        return self._world.dp_group.all_reduce(vote)
