"""A run under one layout: all that the estimates of memory and time read."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from megatron.config.topology import Topology
from megatron.config.training import TrainConfig
from megatron.pipeline.layout import PipelineLayout
from megatron.planner.cluster import Cluster
from megatron.planner.layers import Layer, once_each, sketch_layers

Layers = tuple[Layer, ...]

#: The commands whose sample is two rows: the chosen answer and the rejected one.
_ON_PAIRS = "reward", "dpo"


@dataclass(frozen=True)
class Workload:
    config: TrainConfig
    topology: Topology
    layout: PipelineLayout
    cluster: Cluster
    layers: Sequence[Layer]

    @classmethod
    def of(
        cls, config: TrainConfig, topology: Topology, layout: PipelineLayout, cluster: Cluster
    ) -> Self:
        layers = sketch_layers(layout, topology.tp, frozen=config.run.eval_only)
        return cls(config, topology, layout, cluster, layers)

    @cached_property
    def stages(self) -> list[Layers]:
        return [tuple(self.layers[stage.start : stage.stop]) for stage in self.layout.stages]

    @cached_property
    def ranks(self) -> list[Layers]:
        """The layers of each rank of the pipeline."""
        ranks: list[Layers] = [()] * self.topology.pp
        for stage, layers in enumerate(self.stages):
            ranks[self.layout.schedule.rank_of(stage)] += layers
        return ranks

    @property
    def parameters(self) -> int:
        """As Megatron counts them: with the rows that pad the vocabulary."""
        shares = once_each(share for layer in self.layers for share in layer.shares)
        tensor = self.topology.tp
        return sum(each.elements * (1 if each.is_replicated else tensor) for each in shares)

    @property
    def trains(self) -> bool:
        return not self.config.run.eval_only

    @property
    def micro_batches(self) -> int:
        batch = self.config.batch
        return batch.full_size // (batch.micro_batch_size * self.topology.dp)

    @property
    def tokens(self) -> int:
        """In a micro-batch."""
        rows = 2 if self.config.command in _ON_PAIRS else 1
        return rows * self.config.batch.micro_batch_size * self.config.batch.seq_length

    @property
    def zero_stage(self) -> int:
        return self.config.parallel.zero_stage if self.topology.dp > 1 else 0

    @property
    def value_bytes(self) -> int:
        """Of one element of a weight or an activation."""
        return 4 if self.config.precision.name == "fp32" else 2

    @property
    def gradient_bytes(self) -> int:
        """Of one element of a matrix's gradient."""
        precision = self.config.precision
        return 2 if precision.fp16 and not precision.accumulate_allreduce_grads_in_fp32 else 4

    @property
    def residual_bytes(self) -> int:
        return 4 if self.config.precision.fp32_residual_connection else self.value_bytes

    @property
    def held_elements(self) -> int:
        """Of the residual stream, for one micro-batch on one rank."""
        ways = self.topology.tp if self.config.parallel.splits_sequence else 1
        return self.tokens * self.layout.model.hidden_size // ways

    @property
    def stream_bytes(self) -> int:
        """Of what passes from one layer to the next."""
        return self.held_elements * self.residual_bytes
