"""The float32 weights and moments of the part of a bucket that a rank updates."""

import torch
from torch import Tensor

from megatron.kernels import AdamStep
from megatron.optim.bucket import Bucket
from megatron.optim.rules import UpdateRule

WEIGHT, AVERAGE = "weight", "ema"


class MasterState:
    """In float32 on the bucket's device, the weights are the working ones and not a copy."""

    def __init__(
        self, bucket: Bucket, rule: UpdateRule, offload: bool, ema_decay: float | None = None
    ) -> None:
        self.bucket, self._rule = bucket, rule
        self.weights = bucket.owned_values
        if bucket.trainable:
            home = torch.device("cpu") if offload else self.weights.device
            self.weights = self.weights.to(home, torch.float32, copy=offload)
        names = rule.moments if bucket.trainable else ()
        self.moments = {name: torch.zeros_like(self.weights) for name in names}
        self._rounded = None if self.weights is bucket.owned_values else bucket.owned_values
        self._lr_factor = bucket.weights[0].lr_factor
        self._ema_decay = ema_decay if bucket.trainable else None
        self._average = {} if self._ema_decay is None else {AVERAGE: self.weights.clone()}

    def tensors(self) -> dict[str, Tensor]:
        return {WEIGHT: self.weights, **self.moments, **self._average}

    def update(self, step: AdamStep) -> None:
        """Where the state is on the bucket's device."""
        grad, moments = self.bucket.owned_grads, list(self.moments.values())
        self._rule.update(self.weights, grad, moments, self._rounded, self._adapted(step))
        self.finish_update()

    def update_chunk(self, chunk: slice, grad: Tensor, rounded: Tensor, step: AdamStep) -> None:
        """Leaves the chunk's new working weights in `rounded`."""
        moments = [moment[chunk] for moment in self.moments.values()]
        self._rule.update(self.weights[chunk], grad, moments, rounded, self._adapted(step))

    def finish_update(self) -> None:
        """All the bucket's working weights are new."""
        self.bucket.start_param_sync()
        if self._ema_decay is not None:
            self._average[AVERAGE].lerp_(self.weights, 1 - self._ema_decay)

    def restart_average(self) -> None:
        for average in self._average.values():
            average.copy_(self.weights)

    def adopt_weights(self) -> None:
        """Make the working weights follow `weights`, after those were loaded."""
        if self.weights is not self.bucket.owned_values:
            self.bucket.owned_values.copy_(self.weights)
        self.bucket.start_param_sync()

    def _adapted(self, step: AdamStep) -> AdamStep:
        if self._lr_factor != 1:
            step = step._replace(lr=step.lr * self._lr_factor)
        return step._replace(weight_decay=0.0) if self.bucket.of_vectors else step
