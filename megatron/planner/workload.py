"""A run under one layout: all that the estimates of memory and time read."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property

from megatron.config.engine import EngineConfig
from megatron.config.topology import Topology
from megatron.model.context import DTYPES, LayerContext
from megatron.model.module import Footprint, Load
from megatron.parallel.group import LayerGroups
from megatron.pipeline.layout import PipelineLayout
from megatron.planner.cluster import Cluster
from megatron.planner.layers import Layer, Share, once_each

Layers = tuple[Layer, ...]


@dataclass(frozen=True)
class Workload:
    """A model with its batches, laid out over a cluster."""

    config: EngineConfig
    topology: Topology
    layout: PipelineLayout
    cluster: Cluster
    #: Whether a user's layers are run on the meta device. If not, their activations count as none.
    traces: bool = True
    #: The layouts of a search share it, so that each kind of layer is built only a few times.
    _sketches: dict[Hashable, Layers] = field(default_factory=dict, compare=False, repr=False)

    @cached_property
    def layers(self) -> Layers:
        config, groups, layout = self.config, LayerGroups.unconnected(self.topology), self.layout
        key = groups, config.parallel.splits_sequence, config.compute, self.cluster.is_cpu
        if key not in self._sketches:
            context = LayerContext.of(config, groups).replace(for_cpu=self.cluster.is_cpu)
            twins = {n: Layer(layout, n, context, config.trains) for n in layout.distinct_layers()}
            self._sketches[key] = tuple(twins[each.twin] for each in layout.declared)
        return self._sketches[key]

    @cached_property
    def stages(self) -> list[Layers]:
        return [self.layers[stage.start : stage.stop] for stage in self.layout.stages]

    @cached_property
    def ranks(self) -> list[Layers]:
        """The layers of each rank of the pipeline."""
        ranks: list[Layers] = [()] * self.topology.pp
        for stage, layers in enumerate(self.stages):
            ranks[self.layout.schedule.rank_of(stage)] += layers
        return ranks

    @cached_property
    def load(self) -> Load:
        config, batch = self.config, self.config.batch
        element, precision = DTYPES[config.precision.name].itemsize, config.precision
        return Load(
            config.rows_a_sample * batch.micro_batch_size * batch.seq_length // self.topology.cp,
            batch.seq_length,
            element,
            4 if precision.fp32_residual_connection else element,
            2 if precision.has_narrow_gradients else 4,
            config.trains,
            self.layout.schedule.splits_backward,
        )

    def footprint(self, layer: Layer) -> Footprint:
        return layer.footprint(self.load, self.traces)

    def weight_bytes(self, share: Share) -> int:
        return share.elements * self.load.element_size

    def gradient_bytes(self, share: Share) -> int:
        size = share.kind.grad_dtype(self.config.precision).itemsize
        return share.elements * size * share.kind.trainable

    @property
    def parameters(self) -> int:
        """The model's size as Megatron counts it, with the rows that pad the vocabulary."""
        shares = once_each(share for layer in self.layers for share in layer.shares)
        return sum(each.elements * (self.topology.tp if each.is_sharded else 1) for each in shares)

    @property
    def micro_batches(self) -> int:
        batch = self.config.batch
        return batch.full_size // (batch.micro_batch_size * self.topology.dp)

    @property
    def zero_stage(self) -> int:
        return self.config.parallel.zero_stage if self.topology.along("dp", "cp") > 1 else 0

    @property
    def residual_bytes(self) -> int:
        """The size of what passes from one layer to the next, on one rank."""
        ways = self.topology.tp if self.config.parallel.splits_sequence else 1
        return (
            self.load.tokens
            * self.layout.model.hidden_size
            // ways
            * self.load.residual_element_size
        )
