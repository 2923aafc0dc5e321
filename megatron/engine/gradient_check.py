"""Catches a user's layer that mixes replicated values into one TP rank's columns without a sum.

Each rank then has only a term of their gradient, and would train on it without an error. But
whatever is replicated must have the same gradient on all TP ranks, and that is cheap to compare.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from megatron.config.errors import UserError
from megatron.optim.model_state import ModelState
from megatron.parallel.placement import REPLICATED
from megatron.pipeline.segment import BuiltLayer

_VALUES_COMPARED = 1024
#: Ranks that see the same inputs differ by no more than the order of atomic sums.
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-3, torch.bfloat16: 4e-3}
#: A weight that starts at zero hides any fault behind it, until updates have made it grow.
_STEPS = 100
_OUTPUT, _INPUT = "the output", "the input"


class GradientCheck:
    """Compares one layer's replicated gradients over the TP ranks, in a job's first steps."""

    def __init__(self, layer: BuiltLayer, state: ModelState) -> None:
        self._layer, self._steps_left = layer, _STEPS
        names = {w.global_name for w in layer.weights if w.placement.axes.tp == REPLICATED}
        #: Views of the weights' gradients, and copies of the activations' from the last backward.
        self._samples = {
            shard.name: _sample(shard.values)
            for bucket in state.buckets
            if bucket.kind.trainable
            for shard in bucket.owned_shards(bucket.owned_grads)
            if shard.name in names
        }
        self._hook = layer.module.register_forward_hook(self._watch)

    @classmethod
    def of(cls, layers: Sequence[BuiltLayer], state: ModelState) -> list["GradientCheck"]:
        return [
            cls(layer, state)
            for layer in layers
            if layer.context.tp_group.size > 1 and not layer.is_built_in
            if not layer.context.residual.split
            if any(weight.placement.is_sharded for weight in layer.weights)
        ]

    def __call__(self) -> None:
        if not (samples := self._samples):
            return
        own = torch.cat([each.float() for each in samples.values()])
        parts = (
            self._layer.context.tp_group.stack(own).cpu().split([*map(len, samples.values())], 1)
        )
        seen = dict(zip(samples, parts, strict=True))
        tolerance = _TOLERANCES[self._layer.context.dtype]
        odd = [name for name, x in seen.items() if (x - x[0]).norm() > tolerance * x.norm()]
        if _OUTPUT in odd:  # The cause is in a later layer, whose check names it.
            return
        if odd:
            what = f"the input of {self._layer.spec.name}" if _INPUT in odd else odd[-1]
            raise UserError(
                f"the gradient of {what} differs between the TP ranks, so something that they "
                "share meets their own heads or columns. Declare such a weight with "
                "context.weight(..., partial=True), and pass such a value through "
                "context.to_tensor_parallel."
            )
        self._steps_left -= bool(torch.cat(parts, 1).isfinite().all())
        if not self._steps_left:
            self._hook.remove()
            samples.clear()

    def _watch(self, _: object, inputs: Any, output: Any) -> None:
        for name, tensor in (_INPUT, inputs[0]), (_OUTPUT, output):
            if isinstance(tensor, Tensor) and tensor.requires_grad:
                tensor.register_hook(partial(self._keep, name))

    def _keep(self, name: str, grad: Tensor) -> None:
        self._samples[name] = _sample(grad).clone()


def _sample(values: Tensor) -> Tensor:
    return values.reshape(-1)[:: 1 + values.numel() // _VALUES_COMPARED]
