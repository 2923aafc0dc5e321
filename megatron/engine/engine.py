"""One rank's part of the model, and what it does with a global batch."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from megatron.checkpoint.load import Checkpoint
from megatron.engine.buffers import copied_buffers, load_buffers
from megatron.engine.graphs import start_graphs
from megatron.inference.graphs import DecodeGraphs
from megatron.model.batch import MicroBatch
from megatron.model.build import build_layer
from megatron.model.spec import LayerContext
from megatron.optim.master import WEIGHT
from megatron.optim.model_state import ModelState
from megatron.optim.optimizer import Optimizer, StepStats
from megatron.parallel.residual import ResidualStream
from megatron.parallel.weight import Shard, Weight
from megatron.parallel.world import World
from megatron.pipeline.executor import Executor
from megatron.pipeline.loss import LossLayer, Readout
from megatron.pipeline.segment import BuiltLayer
from megatron.pipeline.stage import Stage
from megatron.training.job import Job

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

#: Times a named part of an iteration.
Timing = Callable[[str], AbstractContextManager[None]]


class Engine:
    """Starts with the weights and the optimizer state of the job's resume."""

    def __init__(self, job: Job, world: World, prefix: str = "") -> None:
        """With a `prefix`, checkpoints hold its tensors beside those of the run's own model."""
        self._prefix = f"{prefix}/" if prefix else ""
        config, precision = job.config, job.config.precision
        self.job, self.world = job, world
        self._dtype = _DTYPES[precision.name]
        self._residual_dtype = torch.float32 if precision.fp32_residual_connection else self._dtype
        self._stream = ResidualStream(world.tp_group, config.parallel.splits_sequence)

        tied = job.layout.tied_weights()
        groups = {ranks: world.across_stages(ranks) for ranks in sorted(set(tied.values()))}
        ties = {name: groups[ranks] for name, ranks in tied.items()}
        self.state = ModelState(world, config.parallel.zero_stage, precision, ties)
        self.decode_graphs = DecodeGraphs(world, self.state, config.compute)
        world.heartbeat.enter("building the model")
        self.layers: list[BuiltLayer] = []
        self._executor = self._build_pipeline()
        self.optimizer = Optimizer(
            self.state, world, config.optimizer, precision, None if prefix else config.ema_decay
        )
        self._restore()
        #: None until the first step has tried to capture them.
        self._has_graphs: bool | None = None if world.device.type == "cuda" else False

    def train_on(self, batches: Sequence[MicroBatch], lr: float, timing: Timing) -> StepStats:
        """One iteration, on this rank's share of a global batch."""
        with timing("forward-backward"):
            stats = self.compute_gradients(batches)
        with timing("optimizer"):
            self.optimizer.step(stats, lr)
        return stats

    def take_metrics(self) -> dict[str, float]:
        """What it has to report beside the loss, since the last call. Every rank calls it."""
        return {}

    def saved_shards(self) -> Iterator[tuple[str, Shard]]:
        return self._prefixed(self.optimizer.counted_shards())

    def saved_buffers(self) -> list[tuple[str, Shard]]:
        """Copies, from the first of the ranks that hold each layer."""
        is_first = self.world.dp_group.rank == self.world.tp_group.rank == 0
        return copied_buffers(self.layers) if is_first else []

    def finish_param_sync(self) -> None:
        """Wait until no weights are under way."""
        self.state.finish_param_sync()

    def compute_gradients(self, batches: Sequence[MicroBatch]) -> StepStats:
        """Forward and backward over this rank's share of a global batch."""
        # Not over the DP group: there it would queue behind the gathers of the new weights.
        denominator = self.world.everyone.all_reduce(self._denominator(batches).view(1))[0]
        denominator = torch.where(denominator > 0, denominator, 1)
        scale = self.optimizer.loss_scale.value * self.state.headroom
        self._set_training(True)
        if self._has_graphs is None:
            self.state.finish_param_sync()
            self._has_graphs = start_graphs(self.job, self.world, self._executor, batches[0])
        # A graph writes to the gradients where they lay at its capture.
        late = self.job.layout.schedule.is_one_round_trip(len(batches)) and not self._has_graphs
        self.state.begin_gradients(len(batches), late)
        losses = self._executor.run(batches, (scale / denominator).float())
        self.state.unshard([])
        self.state.finish_gradients()
        counts_zeros = self.job.config.logging.log_num_zeros_in_grad
        return self.optimizer.measure(self._counted(losses) / denominator, counts_zeros)

    def evaluate(self, global_batches: Iterable[Sequence[MicroBatch]]) -> float:
        """The loss over all of them, without dropout."""
        self._set_training(False)
        totals = torch.zeros(2, dtype=torch.float64, device=self.world.device)
        for batches in global_batches:
            totals[0] += self._counted(self._executor.run(batches, None))
            totals[1] += self._denominator(batches)
        self.state.unshard([])
        loss, denominator = self.world.everyone.all_reduce(totals).tolist()
        return loss / (denominator or 1)

    def outputs(self, batches: Sequence[MicroBatch], readout: Readout) -> list[Tensor]:
        """Forward, without dropout. Ranks that do not hold the last layer get an empty list."""
        self._set_training(False)
        outputs = self._executor.run(batches, None, readout)
        self.state.unshard([])
        return outputs

    def _denominator(self, batches: Sequence[MicroBatch]) -> Tensor:
        loss = self._executor.loss
        return self._counted(list(map(loss.denominator, batches)) if loss else [])

    def _counted(self, terms: list[Tensor]) -> Tensor:
        """This rank's share of a sum over all ranks. Tensor-parallel ones have the same terms."""
        if terms and self.world.tp_group.rank == 0:
            return torch.stack(terms).sum(dtype=torch.float64)
        return torch.zeros((), dtype=torch.float64, device=self.world.device)

    def _set_training(self, training: bool) -> None:
        for layer in self.layers:
            if layer.module.training != training:
                layer.module.train(training)

    def _build_pipeline(self) -> Executor:
        layout, pipe = self.job.layout, self.world.pp_group
        weights: dict[str, Weight] = {}
        stages, loss = {}, None
        for stage in layout.schedule.stages_of(pipe.rank):
            layers = [self._build_layer(number, weights) for number in layout.stages[stage]]
            if stage == layout.schedule.stages - 1:
                loss = LossLayer(layers.pop(), self.state, self._stream)
            stages[stage] = Stage(
                layers,
                self.state,
                self._stream,
                self.job.config.compute,
                layout.schedule.splits_backward,
            )
        self.state.pool_vectors()
        hidden = layout.model.hidden_size
        return Executor(
            layout.schedule, pipe, stages, loss, self._stream, hidden, self._residual_dtype
        )

    def _build_layer(self, number: int, weights: dict[str, Weight]) -> BuiltLayer:
        config, spec = self.job.config, self.job.layout.model.layers[number]
        stream = self._stream if spec.splits_sequence else ResidualStream(self.world.tp_group)
        context = LayerContext(
            spec.name,
            config.run.seed,
            stream,
            self.world.device,
            self._dtype,
            self._residual_dtype,
            config.compute,
        )
        module = build_layer(spec, context, weights, self.job.layout.first_users)
        model = self.job.layout.model
        width = None if number == len(model.layers) - 1 else model.hidden_size
        layer = BuiltLayer(number, spec, context, module, width)
        if config.run.eval_only:
            layer.module.requires_grad_(False)
        self.state.add_layer(number, layer.weights, sees_own_positions=stream.split)
        self.layers.append(layer)
        self.world.heartbeat.beat()
        return layer

    def _prefixed(self, shards: Iterable[tuple[str, Shard]]) -> Iterator[tuple[str, Shard]]:
        return ((kind, shard._replace(name=self._prefix + shard.name)) for kind, shard in shards)

    def _restore(self) -> None:
        resume, optimizer = self.job.resume, self.optimizer
        if (source := resume.checkpoint or resume.pretrained) is None:
            return
        self.world.heartbeat.enter("loading the weights")
        with self.world.together():
            shards = (p for p in optimizer.owned_shards() if resume.loads_moments or p[0] == WEIGHT)
            source.fill(
                self._prefixed(shards) if resume.checkpoint else shards, self.world.heartbeat.beat
            )
            if checkpoint := source if isinstance(source, Checkpoint) else source.checkpoint:
                load_buffers(self.layers, checkpoint)
        optimizer.adopt_weights(restarts_average=not resume.loads_moments)
        optimizer.updates = resume.counters.updates
        optimizer.loss_scale = resume.loss_scale or optimizer.loss_scale
