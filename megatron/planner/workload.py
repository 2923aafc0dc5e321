"""A run under one layout: all that the estimates of memory and time read."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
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

#: What the busiest rank gets above an even share, if it has one expert. More average out.
_EXCESS_LOAD = 0.5
#: The settings that all models of a job have alike, and that a search or a check may change.
_SHARED = "parallel", "compute", "batch", "busiest_rank_load"


@dataclass(frozen=True)
class Workload:
    """A model with its batches, laid out over a cluster. Other models may share its ranks."""

    config: EngineConfig
    topology: Topology
    layout: PipelineLayout
    cluster: Cluster
    #: Such as PPO's critic, under any layout. `models` has them under this one.
    companions: tuple["Workload", ...] = ()
    #: Whether a user's layers are run on the meta device. If not, their activations count as none.
    traces: bool = True
    #: The layouts of a search share it, so that each kind of layer is built only a few times.
    _sketches: dict[Hashable, Layers] = field(default_factory=dict, compare=False, repr=False)

    @property
    def models(self) -> list["Workload"]:
        """This model, and then its companions."""
        return [self, *self._laid_out]

    @cached_property
    def _laid_out(self) -> list["Workload"]:
        shared = {name: getattr(self.config, name) for name in _SHARED}
        return [
            replace(
                each,
                config=replace(each.config, **shared),
                topology=self.topology,
                layout=each.layout.under(self.config.parallel, each.config.model.num_layers),
                cluster=self.cluster,
                traces=self.traces,
            )
            for each in self.companions
        ]

    @cached_property
    def frozen(self) -> "Workload":
        """This model alone, in passes that have no backward."""
        return replace(self, config=replace(self.config, optimizer=None), companions=())

    @cached_property
    def layers(self) -> Layers:
        config, groups, layout = self.config, LayerGroups.unconnected(self.topology), self.layout
        spread = groups, config.parallel.splits_sequence, config.parallel.cp_comm_type
        key = spread, config.compute, config.trains, self.cluster.is_cpu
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
            self._busiest_rank_load(),
            config.rollouts.answer_length / batch.seq_length if config.rollouts else 1,
        )

    def _busiest_rank_load(self) -> float:
        """No more than it would be if every token chose as many of one rank's experts as it can."""
        model, ranks = self.config.model, self.topology.ep
        if not (own := model.experts // ranks):
            return 1
        assumed = self.config.busiest_rank_load or 1 + _EXCESS_LOAD / math.sqrt(own)
        return min(assumed, ranks * min(1, own / model.moe_router_topk))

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
        return sum(each.elements * each.ways for each in self._shares)

    @property
    def trained_parameters(self) -> int:
        return sum(each.elements * each.ways for each in self._shares if each.kind.trainable)

    @property
    def active_parameters(self) -> int:
        """The model's size without padding, and with only the experts that one token chooses."""
        model = self.config.model
        of_experts = sum(each.elements * each.ways for each in self._shares if each.is_of_experts)
        unchosen = of_experts and of_experts - of_experts * model.moe_router_topk // model.experts
        return self.layout.parameters - unchosen

    @property
    def _shares(self) -> list[Share]:
        return once_each(share for layer in self.layers for share in layer.shares)

    @property
    def micro_batches(self) -> int:
        return self.config.batch.micro_batches(self.topology.dp)

    @cached_property
    def has_replicas(self) -> bool:
        """Whether ZeRO has ranks to shard anything over."""
        edp = self.topology.edp if self.config.model.experts else 1
        return edp * self.topology.along("dp", "cp") > 1

    @cached_property
    def zero_stage(self) -> int:
        return self.config.parallel.zero_stage if self.has_replicas else 0

    def replicas(self, share: Share) -> int:
        """The ranks that hold the same part of these weights."""
        return self.topology.edp if share.is_of_experts else self.topology.dp * self.topology.cp

    def zero_stage_of(self, share: Share) -> int:
        return share.kind.zero_stage(self.zero_stage) if self.replicas(share) > 1 else 0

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
