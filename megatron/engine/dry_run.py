"""Finds a job's calls to kernels, by running one layer of each kind on a few tokens.

The layers are the job's own, with its widths, dtypes, options and TP group. So nothing here lists
kernels, and a new one is found as soon as a layer or the optimizer calls it. The layers are dropped
again, one at a time, before the real model is built.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from megatron.config.divisors import round_up
from megatron.config.notices import log
from megatron.config.topology import Topology
from megatron.engine.spec import EngineSpec
from megatron.kernels.check import Call, recording
from megatron.kernels.gradients import deferred_sums
from megatron.model.batch import MicroBatch
from megatron.model.build import build_layer
from megatron.model.context import LayerContext
from megatron.model.metrics import MetricTable
from megatron.model.sketch import sketch
from megatron.optim.bucket import BucketKind
from megatron.optim.model_state import ModelState
from megatron.optim.optimizer import Optimizer
from megatron.parallel.fp8_linear import cast_weights
from megatron.parallel.weight import Role, Weight
from megatron.parallel.world import World

#: Far above a real rate, so that a wrong update stands out from the weights.
_LEARNING_RATE = 0.5


class BatchShape(NamedTuple):
    """The size of a made-up micro-batch."""

    samples: int
    length: int


#: Post-training's samples come in pairs.
SMALL_BATCH = BatchShape(samples=2, length=96)


class DryRun:
    """One model's trial on this rank. The ranks of a stage must run it together."""

    def __init__(self, spec: EngineSpec, world: World, shape: BatchShape = SMALL_BATCH) -> None:
        self._spec, self._config, self._layout = spec, spec.config, spec.layout
        self._world, self._device = world, world.device
        # The other attention kernels are checked where they are chosen.
        compute = dataclasses.replace(spec.config.compute, attention_backend="softmax")
        self._context = LayerContext.of(spec.config, world.layer_groups, world.device).replace(
            compute=compute
        )
        self._generator = torch.Generator(world.device).manual_seed(0)
        multiple = math.lcm(world.tp_group.size, spec.config.parallel.length_multiple)
        length = min(spec.config.batch.seq_length, round_up(shape.length, multiple))
        self._shape = shape._replace(length=length)

    def calls(self) -> Iterator[Call]:
        layout = self._layout
        stages = layout.schedule.stages_of(self._world.pp_group.rank)
        for index in layout.distinct_layers(n for stage in stages for n in layout.stages[stage]):
            with recording(self._device) as calls:
                self._try_layer(index)
            yield from calls
        if self._config.trains:
            with recording(self._device) as calls:
                self._run_optimizer()
            yield from calls

    def _try_layer(self, index: int) -> None:
        spec = self._layout.model.layers[index]
        declared = sketch(spec, LayerContext(self._config.model))
        if not any(isinstance(weight, Weight) for weight in declared.parameters()):
            return  # A plain torch module calls none of our kernels.
        try:
            self._run_layer(index)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # A user's layer round one of ours may insist on real batches.
            log.warning(
                f"The kernels of layer {spec.name} are not all checked, since it fails on a trial "
                f"batch of {self._shape.samples} x {self._shape.length} tokens: {error!r}"
            )

    def _run_layer(self, index: int) -> None:
        model, context = self._layout.model, self._context.replace(metrics=MetricTable())
        layer = build_layer(model.layers[index], context, {}, self._layout.first_users)
        self._perturb(layer)
        self._give_buckets(layer)
        if in_fp8 := [w for w in layer.parameters() if isinstance(w, Weight) and w.fp8]:
            cast_weights(in_fp8)
        batch = self._batch()
        x = batch.tokens
        if index:
            held = model.layers[index].context(context).residual.held_length(x.shape[1])
            x = self._random(self._shape.samples, held, model.hidden_size)
            x = x.to(context.residual_dtype).requires_grad_()
        with torch.no_grad():
            layer.eval()(x, batch)
        if self._config.trains and (output := layer.train()(x, batch)).requires_grad:
            with deferred_sums:
                output.backward(self._random(*output.shape).to(output.dtype))

    @torch.no_grad()
    def _perturb(self, layer: nn.Module) -> None:
        """Biases of zero, gains of one and empty gradient buffers would hide mistakes."""
        for weight in layer.parameters():
            if isinstance(weight, Weight) and weight.role == "vector":
                weight.add_(self._random(*weight.shape), alpha=0.25)
                weight.main_grad = self._random(*weight.shape) if weight.requires_grad else None
            elif isinstance(weight, Weight) and weight.role == "router":
                # Otherwise its bias might decide alone, and leave some rank's experts no rows.
                weight.add_(self._random(*weight.shape), alpha=weight.shape[1] ** -0.5)

    def _give_buckets(self, layer: nn.Module) -> None:
        """Gives gradient buffers to the weights whose kernels depend on having the run's own."""
        for weight in layer.parameters():
            if (
                isinstance(weight, Weight)
                and (weight.ndim == 3 or weight.role == "embedding" or weight.fp8)
                and weight.requires_grad
            ):
                dtype = BucketKind.of(weight).grad_dtype(self._config.precision)
                weight.main_grad = self._random(*weight.shape).to(dtype)

    def _batch(self) -> MicroBatch:
        samples, length = self._shape
        positions = torch.arange(length, device=self._device).repeat(samples, 1)
        tokens = torch.randint_like(positions, self._spec.vocab_size)
        # A row of post-training has no target at its last position.
        loss_mask = (positions < length - 1).float()
        batch = MicroBatch(tokens, tokens.roll(-1, 1), loss_mask, positions, None, first_sample=7)
        batch = batch.cut(self._world.cp_group)
        return self._spec.trial_batch(batch) if self._spec.trial_batch else batch

    def _run_optimizer(self) -> None:
        """Two updates of a weight of each role, since the first starts from moments of zero."""
        config, alone = self._config, World(Topology(), self._device)
        rows, hidden = self._shape.samples * self._shape.length, self._layout.model.hidden_size
        weights = [
            self._weight("matrix", rows, hidden),
            self._weight("embedding", rows, hidden),
            *(self._weight("vector", hidden) for _ in range(2)),
        ]
        weights[-1].requires_grad_(False)
        state = ModelState(alone, 0, config.precision, {})
        state.add_layer(0, weights)
        state.close_pools()
        optimizer = Optimizer(state, alone, config.optimizer, config.precision)
        for bucket in state.buckets:
            bucket.owned_grads.copy_(self._random(len(bucket.owned_grads)))
        stats = optimizer.measure(self._random(), MetricTable())
        for _ in range(2):
            optimizer.step(stats, _LEARNING_RATE)
        if config.logs_weight_norm:
            optimizer.weight_norm()

    def _weight(self, role: Role, *shape: int) -> Weight:
        declared = LayerContext(self._config.model).weight(*shape, role=role)
        return declared.holding("trial", self._random(*shape).to(self._context.dtype))

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self._device)
