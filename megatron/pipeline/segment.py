"""Layers that share one autograd graph: a single one, or several that are recomputed together."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import cast

import torch
from torch import Tensor, nn

from megatron import kernels
from megatron.config.errors import UserError
from megatron.kernels.function import run_backward
from megatron.kernels.gradients import accumulate, deferred_sums
from megatron.model.batch import MicroBatch
from megatron.model.context import LayerContext
from megatron.model.module import described
from megatron.model.sketch import is_built_in
from megatron.model.spec import LayerSpec
from megatron.parallel.residual import ResidualStream
from megatron.parallel.weight import Postponed, Weight


@dataclass(frozen=True)
class BuiltLayer:
    """A layer's module on this rank. Calling it checks its output, and attaches its losses."""

    #: Its place in the model, from 0.
    index: int
    spec: LayerSpec
    context: LayerContext
    module: nn.Module
    #: The width of its output. None for the last layer, which gives the loss.
    width: int | None

    @property
    def weights(self) -> list[Weight]:
        return cast(list[Weight], list(self.module.parameters()))

    @cached_property
    def is_built_in(self) -> bool:
        return is_built_in(self.module)

    def __call__(self, x: Tensor, batch: MicroBatch) -> Tensor:
        if not self.is_built_in:
            self._seed_torch(batch)
        if self.context.metrics.has_losses:
            self.context.metrics.losses = [] if torch.is_grad_enabled() else None
        output = self.module(x, batch)
        samples, length = batch.tokens.shape
        held = self.context.residual.held_length(length)
        # A message of another size than its receiver expects would be misread without an error.
        expected = () if self.width is None else (samples, held, self.width)
        if getattr(output, "shape", None) != expected:
            raise UserError(
                f"layer {self.spec.name} must return a tensor of the shape {expected}, but gave "
                f"{described(output)}. Only the last layer gives the loss."
            )
        if self.context.metrics.losses is not None:
            output = self.context.metrics.attach_losses(output)
        dtype = self.context.residual_dtype
        return output if self.width is None or output.dtype == dtype else output.to(dtype)

    def _seed_torch(self, batch: MicroBatch) -> None:
        """Makes a user's `nn.Dropout` repeat in recomputation, over TP and after a resume."""
        device = self.context.device
        on_gpu = device.type == "cuda"
        generator = (
            torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator
        )
        name = f"{self.spec.name}@{batch.first_sample}"
        name += f"/{rank}" if (rank := self.context.groups.cp.rank) else ""
        generator.manual_seed(kernels.random_key(self.context.seed, name))


class Segment:
    """Layers that run as one. If it `recomputes`, backward starts by running them again."""

    def __init__(
        self, layers: Sequence[BuiltLayer], residual: ResidualStream, recomputes: bool = False
    ) -> None:
        self._layers, self._residual, self.recomputes = layers, residual, recomputes
        self.name, self.indexes = layers[0].spec.name, [layer.index for layer in layers]
        self.weights = [weight for layer in layers for weight in layer.weights]
        self._is_built_in = all(layer.is_built_in for layer in layers)

    def __call__(self, x: Tensor, batch: MicroBatch) -> Tensor:
        for layer in self._layers:
            if layer.spec.splits_sequence or not self._residual.split:
                x = layer(x, batch)
            else:
                whole = self._residual.to_whole(x) if layer.index else x
                x = self._residual.from_whole(layer(whole, batch))
        return x

    def recompute(self, x: Tensor, batch: MicroBatch) -> Tensor:
        """The forward pass again, without counting its metrics twice."""
        metrics = self._layers[0].context.metrics
        was_recording, metrics.is_recording = metrics.is_recording, False
        output = self(x, batch)
        metrics.is_recording = was_recording
        return output

    def backward(self, leaf: Tensor, output: Tensor, grad: Tensor) -> Tensor | None:
        """Add to the weights' gradients, and return that of the input."""
        if output.requires_grad:
            with deferred_sums:
                run_backward(output, grad, builds_graphs=not self._is_built_in)
        for weight in self.weights:  # Plain torch operations leave their gradients in `.grad`.
            if (left := weight.grad) is not None:
                weight.grad = None
                accumulate([weight], partial(Tensor.add_, other=left))
        if not leaf.requires_grad:
            return None
        return torch.zeros_like(leaf) if leaf.grad is None else leaf.grad

    @contextlib.contextmanager
    def postponing(self) -> Iterator[list[Postponed]]:
        """Collects the work on the weights' gradients, which backward then leaves undone."""
        postponed: list[Postponed] = []
        for weight in self.weights:
            weight.postponed = None if weight.is_pooled else postponed
        try:
            yield postponed
        finally:
            for weight in self.weights:
                weight.postponed = None


def fresh_leaf(x: Tensor) -> Tensor:
    """The leaf rule: a graph starts at a new leaf, and only there is `.grad` ever read.

    So autograd has no cause to warn, and no gradient of an earlier micro-batch can linger.
    """
    return x.detach().requires_grad_(x.is_floating_point() and torch.is_grad_enabled())
