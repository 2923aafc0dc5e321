"""Finds a job's calls to kernels, by running one layer of each kind on a few tokens.

The layers are the job's own, with its widths, dtypes, options and TP group. So nothing here lists
kernels, and a new one is found as soon as a layer or the optimizer calls it. The layers are dropped
again, one at a time, before the real model is built.
"""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from megatron.config.divisors import round_up
from megatron.config.notices import log
from megatron.config.topology import Topology
from megatron.engine.decoding_call import decoding_call
from megatron.kernels.check import Call, recording
from megatron.model.batch import MicroBatch
from megatron.model.build import build_layer
from megatron.model.spec import LayerContext
from megatron.optim.model_state import ModelState
from megatron.optim.optimizer import Optimizer
from megatron.parallel.residual import ResidualStream
from megatron.parallel.weight import Placement, Weight
from megatron.parallel.world import World
from megatron.training.job import Job

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
#: Far above a real rate, so that a wrong update stands out from the weights.
_LEARNING_RATE = 0.5


class BatchShape(NamedTuple):
    samples: int
    length: int


#: Post-training's samples come in pairs.
SMALL_BATCH = BatchShape(samples=2, length=96)


class DryRun:
    """The ranks of a TP group must run it together."""

    def __init__(self, job: Job, world: World, shape: BatchShape = SMALL_BATCH) -> None:
        self._job, self._world, self._device = job, world, world.device
        self._dtype = DTYPES[job.config.precision.name]
        self._trains = not job.config.run.eval_only
        self._generator = torch.Generator(world.device).manual_seed(0)
        length = min(job.config.batch.seq_length, round_up(shape.length, world.tp_group.size))
        self._shape = shape._replace(length=length)

    def calls(self) -> Iterator[Call]:
        for number in self._one_layer_of_each_kind():
            with recording(self._device) as calls:
                self._try_layer(number)
            yield from calls
        if self._trains:
            with recording(self._device) as calls:
                self._run_optimizer()
            yield from calls

    def decoding_call(self) -> Call:
        return decoding_call(self._job.config.model, self._dtype, self._world)

    def _one_layer_of_each_kind(self) -> list[int]:
        layout, kinds = self._job.layout, {}
        for stage in layout.schedule.stages_of(self._world.pp_group.rank):
            for number in layout.stages[stage]:
                spec, shapes = layout.model.layers[number], layout.layer_shapes[number]
                ends = number == 0, number == len(layout.model.layers) - 1
                kinds[spec.kind, spec.splits_sequence, ends, *shapes.values()] = number
        return list(kinds.values())

    def _try_layer(self, number: int) -> None:
        spec = self._job.layout.model.layers[number]
        with torch.device("meta"):
            declared = spec.build(LayerContext(spec.name))
        if not any(isinstance(weight, Weight) for weight in declared.parameters()):
            return  # A plain torch module calls none of our kernels.
        try:
            self._run_layer(number)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # A user's layer round one of ours may insist on real batches.
            log.warning(
                f"The kernels of layer {spec.name} are not all checked, since it fails on a trial "
                f"batch of {self._shape.samples} x {self._shape.length} tokens: {error!r}"
            )

    def _run_layer(self, number: int) -> None:
        layout, context = self._job.layout, self._context(number)
        layer = build_layer(layout.model.layers[number], context, {}, layout.first_users)
        self._perturb_vectors(layer)
        batch = self._batch()
        x = batch.tokens
        if number:
            held = context.stream.held_length(self._shape.length)
            x = self._random(self._shape.samples, held, layout.model.hidden_size)
            x = x.to(context.residual_dtype).requires_grad_()
        with torch.no_grad():
            layer.eval()(x, batch)
        if self._trains and (output := layer.train()(x, batch)).requires_grad:
            output.backward(self._random(*output.shape).to(output.dtype))

    def _context(self, number: int) -> LayerContext:
        config, spec = self._job.config, self._job.layout.model.layers[number]
        split = spec.splits_sequence and config.parallel.splits_sequence
        return LayerContext(
            spec.name,
            config.run.seed,
            ResidualStream(self._world.tp_group, split),
            self._device,
            self._dtype,
            torch.float32 if config.precision.fp32_residual_connection else self._dtype,
            # The other attention kernels are checked where they are chosen.
            dataclasses.replace(config.compute, attention_backend="softmax"),
        )

    @torch.no_grad()
    def _perturb_vectors(self, layer: nn.Module) -> None:
        """Biases of zero, gains of one and empty gradient buffers would hide mistakes."""
        for weight in layer.parameters():
            if isinstance(weight, Weight) and weight.is_vector:
                weight.add_(self._random(*weight.shape), alpha=0.25)
                weight.main_grad = self._random(*weight.shape) if weight.requires_grad else None

    def _batch(self) -> MicroBatch:
        samples, length = self._shape
        positions = torch.arange(length, device=self._device).repeat(samples, 1)
        tokens = torch.randint_like(positions, self._job.tokenizer.vocab_size)
        # A row of post-training has no target at its last position.
        loss_mask = (positions < length - 1).float()
        batch = MicroBatch(tokens, tokens.roll(-1, 1), loss_mask, positions, None, first_sample=7)
        return self._job.recipe.trial_batch(batch)

    def _run_optimizer(self) -> None:
        """Two updates of a matrix and a vector, since the first starts from moments of zero."""
        config, alone = self._job.config, World(Topology(), self._device)
        hidden = self._job.layout.model.hidden_size
        weights = [
            self._weight(self._shape.samples * self._shape.length, hidden),
            self._weight(hidden),
            self._weight(hidden, trainable=False),
        ]
        state = ModelState(alone, 0, config.precision, {})
        state.add_layer(0, weights, sees_own_positions=False)
        state.pool_vectors()
        optimizer = Optimizer(state, alone, config.optimizer, config.precision)
        for bucket in state.buckets:
            bucket.owned_grads.copy_(self._random(len(bucket.owned_grads)))
        stats = optimizer.measure(self._random())
        for _ in range(2):
            optimizer.step(stats, _LEARNING_RATE)
        if config.logging.log_params_norm:
            optimizer.weight_norm()

    def _weight(self, *shape: int, trainable: bool = True) -> Weight:
        values = self._random(*shape).to(self._dtype)
        return Weight.named("trial", values, Placement.replicated(shape), trainable)

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self._device)
