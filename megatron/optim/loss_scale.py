"""Keeps fp16 gradients between underflow and overflow."""

from dataclasses import dataclass, replace
from typing import Self

from megatron.config.optimizer import PrecisionConfig


@dataclass(frozen=True)
class LossScale:
    """The factor on the loss, and the counts that decide when it changes."""

    value: float
    #: The scale halves at each overflow once this has counted down.
    patience: int
    clean_steps: int = 0

    @classmethod
    def initial(cls, config: PrecisionConfig) -> Self:
        value = (config.loss_scale or config.initial_loss_scale) if config.fp16 else 1.0
        return cls(float(value), config.hysteresis)

    def after_step(self, config: PrecisionConfig, overflowed: bool) -> Self:
        if not config.has_dynamic_scale:
            return self
        if overflowed:
            patience = max(0, self.patience - 1)
            value = self.value if patience else max(self.value / 2, config.min_loss_scale)
            return type(self)(value, patience)
        if self.clean_steps + 1 >= config.loss_scale_window:
            return type(self)(self.value * 2, config.hysteresis)
        return replace(self, clean_steps=self.clean_steps + 1)
