"""The float32 weights and moments of the part of a bucket that a rank updates."""

import torch
from torch import Tensor

from megatron.kernels import AdamStep
from megatron.optim.bucket import Bucket
from megatron.optim.rules import Rule

WEIGHT, AVERAGE = "weight", "ema"


class MasterState:
    """In float32 on the bucket's device, the weights are the working ones and not a copy."""

    def __init__(
        self, bucket: Bucket, rule: Rule, offload: bool, ema_decay: float | None = None
    ) -> None:
        self.bucket, self._rule, self._offload = bucket, rule, offload
        self.weights = bucket.owned_values
        if bucket.trainable:
            home = torch.device("cpu") if offload else self.weights.device
            self.weights = self.weights.to(home, torch.float32, copy=offload)
        names = rule.moments if bucket.trainable else ()
        self.moments = {name: torch.zeros_like(self.weights) for name in names}
        self._ema_decay = ema_decay if bucket.trainable else None
        self._average = {} if self._ema_decay is None else {AVERAGE: self.weights.clone()}

    def tensors(self) -> dict[str, Tensor]:
        return {WEIGHT: self.weights, **self.moments, **self._average}

    def update(self, step: AdamStep) -> None:
        bucket, moments = self.bucket, list(self.moments.values())
        working, grad = bucket.owned_values, bucket.owned_grads
        step = step._replace(lr=step.lr * bucket.weights[0].lr_factor)
        if bucket.of_vectors:
            step = step._replace(weight_decay=0.0)
        is_rounded = working.dtype != torch.float32
        if self._offload:
            grad, staged = _on_host(grad).copy_(grad), _on_host(working) if is_rounded else None
            self._rule.update(self.weights, grad, moments, staged, step)
            working.copy_(self.weights if staged is None else staged, non_blocking=is_rounded)
        else:
            self._rule.update(self.weights, grad, moments, working if is_rounded else None, step)
        bucket.publish()
        if self._ema_decay is not None:
            self._average[AVERAGE].lerp_(self.weights, 1 - self._ema_decay)

    def restart_average(self) -> None:
        for average in self._average.values():
            average.copy_(self.weights)

    def adopt_weights(self) -> None:
        """Make the working weights follow `weights`, after those were loaded."""
        if self.weights is not self.bucket.owned_values:
            self.bucket.owned_values.copy_(self.weights)
        self.bucket.publish()


def _on_host(like: Tensor) -> Tensor:
    """Pinned memory comes from torch's cache, which reuses it only once a copy has left it."""
    return torch.empty_like(like, device="cpu", pin_memory=like.is_cuda)
