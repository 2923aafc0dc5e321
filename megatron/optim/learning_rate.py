"""The learning rate as a function of the samples that updates have been made from."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from megatron.config.batch import BatchConfig
from megatron.config.errors import UserError
from megatron.config.optimizer import LearningRateConfig

#: How much of the way from the lowest rate to the peak is left, for a share of the decay done.
_DECAYS: dict[str, Callable[[float], float]] = {
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "exponential": lambda done: 2 ** (1 - done) - 1,
    "minus_sqrt": lambda done: 1 - math.sqrt(done),
}


@dataclass(frozen=True)
class LearningRateSchedule:
    """A warm-up, a plateau and a decay, in samples, so that they survive a new batch size."""

    peak: float
    warmup_end: float
    #: None stays at the peak.
    decay_style: str | None = None
    decay_start: float = 0
    decay_end: float = 0
    lowest: float = 0

    @classmethod
    def of(
        cls,
        config: LearningRateConfig,
        batch: BatchConfig,
        samples_in: Callable[[int], int] | None = None,
    ) -> Self:
        """`samples_in` counts those of the first so many iterations, if their batches differ."""
        samples_in = samples_in or batch.full_size.__mul__
        # The iteration with which the decay ends, if the flags give it as one.
        last = None if config.lr_decay_samples else config.lr_decay_iters or batch.train_iters
        end: float = samples_in(last) if last else config.lr_decay_samples or batch.run_samples
        warmup: float = config.lr_warmup_samples or samples_in(config.lr_warmup_iters)
        if config.lr_warmup_fraction:
            warmup = config.lr_warmup_fraction * end
        assert config.lr is not None
        if config.lr_decay_style == "constant":
            return cls(config.lr, warmup)

        if config.lr_decay_tokens:
            end, last = config.lr_decay_tokens / batch.seq_length, None
        if warmup >= end > 0:
            raise UserError(
                f"the learning rate warms up for {warmup:,.0f} samples, but its decay ends at "
                f"{end:,.0f} (iterations {warmup / batch.full_size:,.0f} and "
                f"{end / batch.full_size:,.0f}). Shorten the warm-up, or raise --lr-decay-iters "
                "or -samples."
            )
        if config.lr_decay_style != "WSD":
            return cls(config.lr, warmup, config.lr_decay_style, warmup, end, config.min_lr)
        iterations = config.lr_wsd_decay_iters or 0
        start = end - (config.lr_wsd_decay_samples or iterations * batch.full_size)
        if last and 0 < iterations <= last:
            start = samples_in(last - iterations)
        if start < warmup and end:
            raise UserError(
                f"WSD's final decay takes {end - start:,.0f} samples, but only {end - warmup:,.0f} "
                "follow the warm-up. Lower --lr-wsd-decay-iters or -samples."
            )
        return cls(config.lr, warmup, config.lr_wsd_decay_style, start, end, config.min_lr)

    def __call__(self, samples: int) -> float:
        if self.warmup_end and samples <= self.warmup_end:
            return self.peak * samples / self.warmup_end
        if self.decay_style is None or samples <= self.decay_start:
            return self.peak
        if samples > self.decay_end:
            return self.lowest
        done = (samples - self.decay_start) / (self.decay_end - self.decay_start)
        return self.lowest + (self.peak - self.lowest) * _DECAYS[self.decay_style](done)

    def __str__(self) -> str:
        start = f"{self.peak:g} after {self.warmup_end:,.0f} samples of warm-up"
        if self.decay_style is None:
            return f"{start}, then constant"
        return (
            f"{start}, {self.decay_style} to {self.lowest:g} from sample {self.decay_start:,.0f} "
            f"to {self.decay_end:,.0f}"
        )
