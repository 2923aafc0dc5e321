"""One sharded model: this rank's layers, buckets and optimizer, and what they do with a batch.

An engine knows no algorithm. It computes gradients, applies an update, evaluates, or runs forward,
and pretraining, DPO, PPO and generation are all made of those.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from megatron.checkpoint.load import Checkpoint
from megatron.config.errors import UserError
from megatron.engine.buffers import copied_buffers, load_buffers, load_pretrained_buffers
from megatron.engine.decode_graphs import DecodeGraphs
from megatron.engine.gradient_check import GradientCheck
from megatron.engine.graphs import start_graphs
from megatron.engine.spec import EngineSpec
from megatron.model.batch import MicroBatch, unmasked_tokens
from megatron.model.build import build_layer
from megatron.model.context import LayerContext
from megatron.optim.model_state import ModelState
from megatron.optim.optimizer import Optimizer, StepStats
from megatron.optim.rules import WEIGHT
from megatron.parallel.placement import Shard
from megatron.parallel.weight import Weight
from megatron.parallel.world import World
from megatron.pipeline.executor import Executor
from megatron.pipeline.loss import LossLayer, Readout
from megatron.pipeline.segment import BuiltLayer
from megatron.pipeline.stage import Stage


class Engine:
    """One rank's part of a model. All ranks build it together, and make the same calls."""

    def __init__(self, spec: EngineSpec, world: World) -> None:
        self.spec, self.world, config = spec, world, spec.config
        self.metrics = spec.layout.metrics.on(world.device)
        context = LayerContext.of(config, world.layer_groups, world.device)
        self._context = context.replace(metrics=self.metrics)

        tied = spec.layout.tied_weights()
        groups = {ranks: world.across_stages(ranks) for ranks in sorted(set(tied.values()))}
        ties = {name: groups[ranks] for name, ranks in tied.items()}
        self.state = ModelState(world, config.parallel.zero_stage, config.precision, ties)
        allows_graphs = config.compute.allows_graphs and spec.layout.is_built_in
        self.decode_graphs = DecodeGraphs(
            world, self.state, allows_graphs, config.model.experts > 0
        )
        world.heartbeat.enter("building the model")
        self.layers: list[BuiltLayer] = []
        self._executor = self._build_pipeline()
        self.optimizer = Optimizer(
            self.state, world, config.optimizer, config.precision, config.ema_decay
        )
        self._gradient_checks = GradientCheck.of(self.layers, self.state)
        self._load()
        #: None until the first step has tried to capture them.
        self._has_graphs: bool | None = None if world.device.type == "cuda" else False

    def compute_gradients(self, batches: Sequence[MicroBatch]) -> StepStats:
        """Forward and backward over this rank's share of a global batch."""
        denominator, grad_scale = self._scale_losses(batches)
        batches = self._cut(batches)
        self._set_mode(training=True, records=True)
        if self._has_graphs is None:
            self.state.make_ready()
            self._has_graphs = start_graphs(self.spec, self.world, self._executor, batches[0])
            if self.spec.graph_obstacle is None:  # The graphs' trials have recorded too.
                self.metrics.discard()
        # A graph writes to the gradients where they lay at its capture.
        late = self.spec.layout.schedule.is_one_round_trip(len(batches)) and not self._has_graphs
        self.state.begin_gradients(len(batches), late)
        losses = self._executor.run(batches, grad_scale)
        self.state.unshard([])
        self.state.finish_gradients()
        for check in self._gradient_checks:
            check()
        loss = self._counted(losses) / denominator
        return self.optimizer.measure(loss, self.metrics, self.spec.config.logs_zeros)

    def update(self, stats: StepStats, lr: float, decoupled_lr: float | None = None) -> None:
        """Applies the gradients, unless they have overflowed."""
        self.optimizer.step(stats, lr, decoupled_lr)
        if not stats.overflowed:
            self.metrics.after_update()

    def evaluate(self, global_batches: Iterable[Sequence[MicroBatch]]) -> float:
        """The loss over all of them, without dropout."""
        totals = torch.zeros(2, dtype=torch.float64, device=self.world.device)
        for batches in global_batches:
            self._set_mode(training=False, records=True)
            totals[0] += self._counted(self._executor.run(self._cut(batches), None))
            totals[1] += self._denominator(batches)
        self.state.unshard([])
        loss, denominator = self.metrics.reduce(self.world.everyone, totals)
        return loss / (denominator or 1)

    def outputs(self, batches: Sequence[MicroBatch], readout: Readout) -> list[Tensor]:
        """Forward, without dropout. Ranks that do not hold the last layer get an empty list.

        Under context parallelism the readout is given this rank's positions.
        """
        self._set_mode(training=False, records=False)
        outputs = self._executor.run(self._cut(batches), None, readout)
        self.state.unshard([])
        return outputs

    def saved_shards(self) -> Iterator[tuple[str, Shard]]:
        """Views of what this rank puts into a checkpoint, each with its kind of state."""
        return self._prefixed(self.optimizer.counted_shards())

    def saved_buffers(self) -> list[tuple[str, Shard]]:
        """Copies of the layers' buffers, from the first of the ranks that hold each layer."""
        is_first = not any(self.world.topology.coordinates(self.world.rank)[1:])
        return copied_buffers(self.layers, self._prefix) if is_first else []

    def built_in_buffers(self) -> list[Shard]:
        """Copies of the buffers that all ranks of a stage must agree on. A user's need not."""
        layers = [layer for layer in self.layers if layer.is_built_in]
        return [shard for _, shard in copied_buffers(layers, self._prefix)]

    def _scale_losses(self, batches: Sequence[MicroBatch]) -> tuple[Tensor, Tensor]:
        """The global batch's denominator, and the gradient of each micro-batch's summed loss."""
        counts = self._denominator(batches).view(1)
        if has_losses := self.spec.layout.metrics.has_losses:
            counts = torch.cat([counts, self._denominator(batches, unmasked_tokens).view(1)])
        # Not over the DP group: there it would queue behind the gathers of the new weights.
        counts = self.world.everyone.all_reduce(counts)
        counts = torch.where(counts > 0, counts, 1)
        scales = (self.optimizer.loss_scale.value * self.state.headroom / counts).float()
        if has_losses:
            self.metrics.grad_scale.copy_(scales[1])
        return counts[0], scales[0]

    def _cut(self, batches: Sequence[MicroBatch]) -> list[MicroBatch]:
        return [each.cut(self.world.cp_group).compacted(self.spec.can_compact) for each in batches]

    def _denominator(
        self, batches: Sequence[MicroBatch], count: Callable[[MicroBatch], Tensor] | None = None
    ) -> Tensor:
        """This rank's share of a count over uncut micro-batches, by default the last layer's."""
        if not (loss := self._executor.loss) or self.world.cp_group.rank:
            return self._counted([])
        return self._counted(list(map(count or loss.denominator, batches)))

    def _counted(self, terms: list[Tensor]) -> Tensor:
        """This rank's share of a sum over all ranks. Tensor-parallel ones have the same terms."""
        if terms and self.world.tp_group.rank == 0:
            return torch.stack(terms).sum(dtype=torch.float64)
        return torch.zeros((), dtype=torch.float64, device=self.world.device)

    def _set_mode(self, training: bool, records: bool) -> None:
        self.metrics.is_recording = records
        for layer in self.layers:
            if layer.module.training != training:
                layer.module.train(training)

    def _build_pipeline(self) -> Executor:
        layout, context = self.spec.layout, self._context
        schedule, residual = layout.schedule, context.residual
        weights: dict[str, Weight] = {}
        stages, loss = {}, None
        for stage in schedule.stages_of(self.world.pp_group.rank):
            layers = [self._build_layer(index, weights) for index in layout.stages[stage]]
            if stage == schedule.stages - 1:
                loss = LossLayer(layers.pop(), self.state, residual)
            stages[stage] = Stage(
                layers, self.state, residual, context.compute, schedule.splits_backward
            )
        self.state.close_pools()
        passing = residual, layout.model.hidden_size, context.residual_dtype
        return Executor(schedule, self.world.pp_group, stages, loss, *passing)

    def _build_layer(self, index: int, weights: dict[str, Weight]) -> BuiltLayer:
        layout, spec = self.spec.layout, self.spec.layout.model.layers[index]
        module = build_layer(spec, self._context, weights, layout.first_users)
        width = None if index == len(layout.declared) - 1 else layout.model.hidden_size
        layer = BuiltLayer(index, spec, spec.context(self._context), module, width)
        for weight in layer.weights:
            if weight.placement.shape != layout.declared[index].shapes.get(weight.global_name):
                raise UserError(
                    f"the shape of {weight.global_name} depends on the layout. Declare it with "
                    "context.weight, by its whole shape and with shard_dim."
                )
        if not self.spec.config.trains:
            module.requires_grad_(False)
        self.state.add_layer(index, layer.weights)
        self.layers.append(layer)
        self.world.heartbeat.beat()
        return layer

    @property
    def _prefix(self) -> str:
        return f"{self.spec.prefix}/" if self.spec.prefix else ""

    def _prefixed(self, shards: Iterable[tuple[str, Shard]]) -> Iterator[tuple[str, Shard]]:
        return ((kind, shard._replace(name=self._prefix + shard.name)) for kind, shard in shards)

    def _load(self) -> None:
        source, updates, optimizer = self.spec.source, self.spec.updates, self.optimizer
        if source is None:
            return
        self.world.heartbeat.enter("loading the weights")
        with self.world.together():
            shards = (s for s in optimizer.owned_shards() if updates is not None or s[0] == WEIGHT)
            if isinstance(source, Checkpoint):
                source.fill(self._prefixed(shards), self.world.heartbeat.beat)
                load_buffers(self.layers, source, self._prefix)
            else:
                source.fill(shards, self.world.heartbeat.beat)
                load_pretrained_buffers(self.layers, source)
        optimizer.adopt_weights(restarts_average=updates is None)
        optimizer.updates = updates or 0
        optimizer.loss_scale = self.spec.loss_scale or optimizer.loss_scale
