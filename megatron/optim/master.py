"""The float32 weights and moments of the part of a bucket that a rank updates."""

import torch
from torch import Tensor

from megatron.kernels import AdamStep
from megatron.optim.bucket import Bucket
from megatron.optim.rules import Rule

WEIGHT = "weight"


class MasterState:
    """In float32 on the bucket's device, the weights are the working ones and not a copy."""

    def __init__(self, bucket: Bucket, rule: Rule, offload: bool) -> None:
        self.bucket, self._rule = bucket, rule
        working = bucket.owned_values
        home = torch.device("cpu") if offload else working.device
        self.weights = working.to(home, torch.float32) if bucket.trainable else working
        names = rule.moments if bucket.trainable else ()
        self.moments = {name: torch.zeros_like(self.weights) for name in names}

    def tensors(self) -> dict[str, Tensor]:
        return {WEIGHT: self.weights, **self.moments}

    def update(self, step: AdamStep) -> None:
        bucket, moments = self.bucket, list(self.moments.values())
        working, grad = bucket.owned_values, bucket.owned_grads
        if not bucket.decays:
            step = step._replace(weight_decay=0.0)
        if self.weights.device == working.device:
            rounded = None if self.weights is working else working
            self._rule.update(self.weights, grad, moments, rounded, step)
        else:
            # Pinned memory comes from torch's cache, and is reused once a copy has left it.
            grad = torch.empty_like(grad, device="cpu", pin_memory=True).copy_(grad)
            rounded = torch.empty_like(working, device="cpu", pin_memory=True)
            is_exact = working.dtype == torch.float32
            self._rule.update(self.weights, grad, moments, None if is_exact else rounded, step)
            working.copy_(rounded.copy_(self.weights) if is_exact else rounded, non_blocking=True)
        bucket.publish()

    def adopt_weights(self) -> None:
        """Make the working weights follow `weights`, after those were loaded."""
        if self.weights is not self.bucket.owned_values:
            self.bucket.owned_values.copy_(self.weights)
        self.bucket.publish()
