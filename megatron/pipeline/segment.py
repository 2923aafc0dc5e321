"""Layers that share one autograd graph: a single one, or several that are recomputed together."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import cast

import torch
from torch import Tensor, nn

from megatron import kernels
from megatron.config.errors import UserError
from megatron.kernels.function import run_backward
from megatron.kernels.gradients import deferred_sums
from megatron.model.batch import MicroBatch
from megatron.model.build import is_built_in
from megatron.model.spec import LayerContext, LayerSpec
from megatron.parallel.residual import ResidualStream
from megatron.parallel.weight import Weight

Job = Callable[[], object]


@dataclass(frozen=True)
class BuiltLayer:
    number: int
    spec: LayerSpec
    context: LayerContext
    module: nn.Module
    #: Of its output. None for the last layer, which gives the loss.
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
        output = self.module(x, batch)
        samples, length = batch.tokens.shape
        held = self.context.stream.held_length(length)
        # A message of another size than its receiver expects would be misread without an error.
        expected = () if self.width is None else (samples, held, self.width)
        if (shape := getattr(output, "shape", None)) != expected:
            raise UserError(
                f"layer {self.spec.name} must return a tensor of the shape {expected}, but gave "
                f"{type(output).__name__ if shape is None else tuple(shape)}."
            )
        dtype = self.context.residual_dtype
        return output if self.width is None or output.dtype == dtype else output.to(dtype)

    def _seed_torch(self, batch: MicroBatch) -> None:
        """So that a user's `nn.Dropout` repeats in recomputation, over TP and after a resume."""
        device = self.context.device
        on_gpu = device.type == "cuda"
        generator = (
            torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator
        )
        name = f"{self.spec.name}@{batch.first_sample}"
        generator.manual_seed(kernels.random_key(self.context.seed, name))


class Segment:
    def __init__(
        self, layers: Sequence[BuiltLayer], stream: ResidualStream, recomputes: bool = False
    ) -> None:
        self._layers, self._stream, self.recomputes = layers, stream, recomputes
        self.name, self.numbers = layers[0].spec.name, [layer.number for layer in layers]
        self.weights = [weight for layer in layers for weight in layer.weights]
        self._is_built_in = all(layer.is_built_in for layer in layers)

    def __call__(self, x: Tensor, batch: MicroBatch) -> Tensor:
        for layer in self._layers:
            if layer.spec.splits_sequence or not self._stream.split:
                x = layer(x, batch)
            else:
                whole = self._stream.to_whole(x) if layer.number else x
                x = self._stream.from_whole(layer(whole, batch))
        return x

    def backward(self, leaf: Tensor, output: Tensor, grad: Tensor) -> Tensor | None:
        """Add to the weights' gradients, and return that of the input."""
        if output.requires_grad:
            with deferred_sums:
                run_backward(output, grad, builds_graphs=not self._is_built_in)
        # Plain torch modules leave their gradients where autograd puts them.
        for weight in self.weights:
            if (left := weight.grad) is not None:
                weight.grad = None
                weight.add_gradient(lambda total, left=left: total.add_(left))  # type: ignore[misc]
        if not leaf.requires_grad:
            return None
        return torch.zeros_like(leaf) if leaf.grad is None else leaf.grad

    @contextlib.contextmanager
    def postponing(self) -> Iterator[list[Job]]:
        """Collects the work on the weights' gradients, which backward then leaves undone."""
        jobs: list[Job] = []
        for weight in self.weights:
            weight.postponed = None if weight.is_vector else jobs
        try:
            yield jobs
        finally:
            for weight in self.weights:
                weight.postponed = None


def fresh_leaf(x: Tensor) -> Tensor:
    """The leaf rule: a graph starts at a new leaf, and only there is `.grad` ever read.

    So autograd has no cause to warn, and no gradient of an earlier micro-batch can linger.
    """
    return x.detach().requires_grad_(x.is_floating_point() and torch.is_grad_enabled())
