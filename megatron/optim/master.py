"""The float32 weights and optimizer state of the part of a bucket that a rank updates."""

import torch
from torch import Tensor

from megatron.optim.bucket import Bucket
from megatron.optim.rules import AVERAGE, WEIGHT, ParamGroup, UpdateStep


class MasterState:
    """A bucket's master weights and the state of its rule. Float32 weights are their own master."""

    def __init__(
        self, bucket: Bucket, group: ParamGroup, offload: bool, ema_decay: float | None = None
    ) -> None:
        assert group.rule and group.weight_decay is not None
        self.bucket, self._rule, self._weight_decay = bucket, group.rule, group.weight_decay
        self._lr_factor = group.lr_factor * bucket.kind.lr_factor
        self.weights, trainable = bucket.owned_values, bucket.kind.trainable
        if trainable:
            home = torch.device("cpu") if offload else self.weights.device
            self.weights = self.weights.to(home, torch.float32, copy=offload)
        self.state = {name: torch.zeros_like(self.weights) for name in group.rule.state * trainable}
        self._rounded = None if self.weights is bucket.owned_values else bucket.owned_values
        self._ema_decay = ema_decay if trainable else None
        self._average = {} if self._ema_decay is None else {AVERAGE: self.weights.clone()}

    def tensors(self) -> dict[str, Tensor]:
        return {WEIGHT: self.weights, **self.state, **self._average}

    def update(self, step: UpdateStep) -> None:
        """Updates state that is on the bucket's device."""
        grad, state = self.bucket.owned_grads, list(self.state.values())
        self._rule.apply(self.weights, grad, state, self._rounded, self._adapted(step))
        self.finish_update()

    def update_chunk(self, chunk: slice, grad: Tensor, rounded: Tensor, step: UpdateStep) -> None:
        """Leaves the chunk's new working weights in `rounded`."""
        state = [each[chunk] for each in self.state.values()]
        self._rule.apply(self.weights[chunk], grad, state, rounded, self._adapted(step))

    def finish_update(self) -> None:
        """Passes the bucket's new working weights on to the other ranks and the average."""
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

    def _adapted(self, step: UpdateStep) -> UpdateStep:
        return step._replace(lr=step.lr * self._lr_factor, weight_decay=self._weight_decay)
