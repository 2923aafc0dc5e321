"""The learning rate as a function of the samples that updates have been made from."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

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
_INVERSE_ROOT = "inverse-square-root"

Unit = Literal["samples", "tokens", "iterations"]


class Rates(NamedTuple):
    """The learning rates of one update."""

    lr: float
    #: That of the word embeddings and the output layer, if they have their own.
    decoupled_lr: float | None = None


class Ruler:
    """Turns the flags' lengths into a schedule's samples, for a run whose batches are all alike."""

    #: What a sample of today's length counts for.
    pace: float = 1

    def __init__(self, batch: BatchConfig) -> None:
        self.batch = batch

    def iterations(self, count: int) -> float:
        return count * self.batch.full_size * self.pace

    def samples(self, count: int) -> float:
        return count

    def tokens(self, count: int) -> float:
        return count / self.batch.seq_length

    def run(self) -> float:
        """The length of a run that is not given in iterations."""
        return self.batch.run_samples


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
    #: Where the warm-up starts.
    initial: float = 0
    #: The word embeddings and the output layer may follow the same curve between other rates.
    decoupled_peak: float | None = None
    decoupled_lowest: float = 0

    @classmethod
    def of(cls, config: LearningRateConfig, batch: BatchConfig, ruler: Ruler | None = None) -> Self:
        assert config.lr is not None
        warmup, decay_start, decay_end = _lengths(config, batch, ruler or Ruler(batch))
        initial = config.lr_warmup_init if warmup else 0
        constant = cls(config.lr, warmup, initial=initial, decoupled_peak=config.decoupled_lr)
        if config.lr_decay_style == "constant":
            return constant
        is_wsd = config.lr_decay_style == "WSD"
        return replace(
            constant,
            decay_style=config.lr_wsd_decay_style if is_wsd else config.lr_decay_style,
            decay_start=decay_start,
            decay_end=decay_end,
            lowest=config.min_lr,
            decoupled_lowest=0 if config.decoupled_lr is None else config.decoupled_lowest,
        )

    def annealed(self, config: LearningRateConfig, start: float, end: float) -> Self:
        """A decay from this schedule's rates at `start` to the flags' lowest ones at `end`."""
        peak, decoupled = self.rates(start)
        its_lowest = 0 if decoupled is None else config.decoupled_lowest
        for flag, lowest, rate in ("", config.min_lr, peak), ("decoupled-", its_lowest, decoupled):
            if rate is not None and lowest >= rate:
                raise UserError(
                    f"the checkpoint's rate of {rate:g} cannot decay to --{flag}min-lr {lowest:g}. "
                    "Lower that, or anneal from an earlier checkpoint."
                )
        decay = config.lr_anneal_style, start, end, config.min_lr
        return type(self)(peak, 0, *decay, decoupled_peak=decoupled, decoupled_lowest=its_lowest)

    def __call__(self, samples: float) -> float:
        return self._between(self.peak, self.lowest, samples)

    def rates(self, samples: float) -> Rates:
        if self.decoupled_peak is None:
            return Rates(self(samples))
        decoupled = self._between(self.decoupled_peak, self.decoupled_lowest, samples)
        return Rates(self(samples), decoupled)

    def is_close_to(self, other: Self) -> bool:
        """Whether the two differ by no more than the rounding of a pace."""
        ends = {name: getattr(other, name) for name in ("warmup_end", "decay_start", "decay_end")}
        is_near = (math.isclose(getattr(self, n), end, rel_tol=1e-13) for n, end in ends.items())
        return all(is_near) and replace(self, **ends) == other

    def __str__(self) -> str:
        text = f"{self.peak:g} after {self.warmup_end:,.0f} samples of warm-up"
        text += f" from {self.initial:g}" * bool(self.initial)
        if self.decay_style is None:
            text += ", then constant"
        else:
            text += (
                f", {self.decay_style} to {self.lowest:g} from sample {self.decay_start:,.0f} "
                f"to {self.decay_end:,.0f}"
            )
        if self.decoupled_peak is None:
            return text
        end = f" to {self.decoupled_lowest:g}" * bool(self.decay_style)
        return f"{text} (decoupled: {self.decoupled_peak:g}{end})"

    def _between(self, peak: float, lowest: float, samples: float) -> float:
        if self.warmup_end and samples <= self.warmup_end:
            return self.initial + (peak - self.initial) * samples / self.warmup_end
        if self.decay_style is None or samples <= self.decay_start:
            return peak
        if samples > self.decay_end:
            return lowest
        if self.decay_style == _INVERSE_ROOT:
            return max(lowest, peak * math.sqrt(max(self.decay_start, 1) / samples))
        done = (samples - self.decay_start) / (self.decay_end - self.decay_start)
        return lowest + (peak - lowest) * _DECAYS[self.decay_style](done)


def unit_of(config: LearningRateConfig, batch: BatchConfig) -> Unit:
    """The unit in which the flags give the end of the decay."""
    # Under steps, a length in iterations counts the largest batches, and not the real ones.
    iterations: Unit = "tokens" if batch.steps else "iterations"
    decay: list[tuple[int | None, Unit]] = [
        (config.lr_decay_tokens, "tokens"),
        (config.lr_decay_samples, "samples"),
        (config.lr_decay_iters, iterations),
    ]
    lengths = [] if config.lr_anneal_style else decay  # An anneal ends with the run.
    lengths += [(batch.train_iters, iterations), (batch.train_samples, "samples")]
    return next((unit for length, unit in lengths if length), "tokens")


def _lengths(
    config: LearningRateConfig, batch: BatchConfig, ruler: Ruler
) -> tuple[float, float, float]:
    """The samples after which the warm-up ends, the decay starts and the decay ends."""
    # The iteration with which the decay ends, if the flags give it as one.
    last = None if config.lr_decay_samples else config.lr_decay_iters or batch.train_iters
    end = ruler.samples(config.lr_decay_samples or 0) or ruler.iterations(last or 0) or ruler.run()
    warmup = ruler.samples(config.lr_warmup_samples) or ruler.iterations(config.lr_warmup_iters)
    if config.lr_warmup_fraction:
        warmup = config.lr_warmup_fraction * end
    start = warmup
    if config.lr_warmup_tokens is not None:
        warmup = ruler.tokens(config.lr_warmup_tokens)
        start = start if config.decays_through_token_warmup else warmup
    if config.lr_decay_tokens:
        end, last = ruler.tokens(config.lr_decay_tokens), None

    if config.lr_decay_style != "constant" and (longest := max(warmup, start)) >= end > 0:
        size = batch.full_size * ruler.pace
        raise UserError(
            f"the learning rate warms up for {longest:,.0f} samples, but its decay ends at "
            f"{end:,.0f} (iterations {longest / size:,.0f} and "
            f"{end / size:,.0f}). Shorten the warm-up, or raise --lr-decay-"
            + ("tokens." if config.lr_decay_tokens else "iters or -samples.")
        )
    if config.lr_decay_style == "WSD":
        iterations = config.lr_wsd_decay_iters or 0
        start = end - (config.lr_wsd_decay_samples or iterations * batch.full_size) * ruler.pace
        if last and 0 < iterations <= last:
            start = ruler.iterations(last - iterations)
        if start < warmup and end:
            raise UserError(
                f"WSD's final decay takes {end - start:,.0f} samples, but only {end - warmup:,.0f} "
                "follow the warm-up. Lower --lr-wsd-decay-iters or -samples."
            )
    return warmup, start, end
