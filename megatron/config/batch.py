"""Batch sizes and the length of the run."""

import bisect
import functools
import re
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Self

from megatron.config.batch_steps import BatchStep, parse_steps
from megatron.config.divisors import nearest_divisor, round_up
from megatron.config.errors import UserError
from megatron.config.fields import Config, flag
from megatron.config.plural import counted

RUN_LENGTHS = "train_iters", "train_samples", "train_tokens"
_LONGEST_RUN = 1 << 50


class DefaultSize(int):
    """A global batch size that the user left to the layout. A resumed run's own replaces it."""


@dataclass(frozen=True, kw_only=True)
class BatchConfig(Config):
    """Batches and run length."""

    seq_length: int = flag(
        "Tokens in a sample.", aliases=("--encoder-seq-length",), at_least=1, at_most=1 << 24
    )
    micro_batch_size: int = flag("Samples that a rank runs at once.", at_least=1, at_most=1 << 24)
    global_batch_size: int | None = flag(
        "Samples in an update. Unset: a resumed run's, or else one micro-batch for each DP rank.",
        None,
        at_least=1,
        at_most=1 << 24,
    )
    rampup_batch_size: tuple[int, int, int] | None = flag(
        "Grow the batch from START in steps of STEP, over SAMPLES samples.",
        None,
        metavar=("START", "STEP", "SAMPLES"),
    )
    step_batch_size_schedule: tuple[str, ...] = flag(
        "The global batch size from so many tokens on, as in 0:768 250B:1536. K, M, B and T stand "
        "for thousand, million, billion and trillion.",
        (),
        metavar="TOKENS:SIZE",
    )
    train_iters: int | None = flag("Updates to train for.", None, at_least=0, at_most=_LONGEST_RUN)
    train_samples: int | None = flag("Samples to train on.", None, at_least=0, at_most=_LONGEST_RUN)
    train_tokens: int | None = flag(
        "Tokens to train on. Beside --train-iters or --train-samples, it only stops the run early.",
        None,
        at_least=0,
        at_most=_LONGEST_RUN << 10,
    )
    skip_train_iteration_range: tuple[str, ...] = flag(
        "Drop the data of these iterations, counted from 1.", (), metavar="FIRST-LAST"
    )

    @functools.cached_property
    def steps(self) -> list[BatchStep]:
        return parse_steps(self.step_batch_size_schedule, self.seq_length)

    @property
    def full_size(self) -> int:
        """The largest global batch of the run."""
        assert self.global_batch_size, "TrainConfig.on() fills it in"
        return int(self.global_batch_size)

    @property
    def run_samples(self) -> int:
        """The length that the data order and the learning rate are laid out for."""
        if self.train_iters is not None:
            return self.train_iters * self.full_size
        if self.train_samples is not None:
            return self.train_samples
        return (self.train_tokens or 0) // self.seq_length

    def micro_batches(self, data_size: int) -> int:
        """How many each of so many DP ranks runs in the largest global batch."""
        return self.full_size // (self.micro_batch_size * data_size)

    def size_after(self, consumed_samples: int) -> int:
        """The global batch size at this point of the run."""
        if self.steps:
            return self.steps[self._steps_begun(consumed_samples) - 1].size
        if self.rampup_batch_size is None:
            return self.full_size
        start, step, samples = self.rampup_batch_size
        if consumed_samples >= samples or start == self.full_size:
            return self.full_size
        samples_per_step = samples / ((self.full_size - start) // step)
        return start + step * int(consumed_samples / samples_per_step)

    def next_step(self, consumed_samples: int) -> BatchStep | None:
        """The first step of --step-batch-size-schedule that lies ahead."""
        begun = self._steps_begun(consumed_samples)
        return self.steps[begun] if begun < len(self.steps) else None

    def evaluation_size(self, consumed_samples: int) -> int:
        """The samples in a batch of validation. They follow a ramp-up, but not the steps."""
        return self.full_size if self.steps else self.size_after(consumed_samples)

    def on(self, data_size: int) -> Self:
        """These settings checked against the DP ranks, with the default batch size filled in."""
        default = self._largest_step or DefaultSize(self.micro_batch_size * data_size)
        batch = replace(self, global_batch_size=self.global_batch_size or default)
        batch.check_split(data_size)
        return batch

    def skip_ranges(self) -> list[tuple[int, int]]:
        """The iteration ranges to skip, in order, with overlapping ones merged."""
        merged: list[tuple[int, int]] = []
        for first, last in sorted(map(_iteration_range, self.skip_train_iteration_range)):
            if merged and first <= merged[-1][1]:
                first, previous_last = merged.pop()
                last = max(last, previous_last)
            merged.append((first, last))
        return merged

    def check(self) -> None:
        self.at_most_one("train_iters", "train_samples")
        self.at_most_one("rampup_batch_size", "step_batch_size_schedule")
        self.skip_ranges()
        if self.steps and self.global_batch_size not in (None, self._largest_step):
            raise UserError(
                f"--global-batch-size is {self.global_batch_size}, but --step-batch-size-schedule "
                f"goes up to {self._largest_step}. Drop --global-batch-size."
            )
        if self.rampup_batch_size is None:
            return
        start, step, samples = self.rampup_batch_size
        if self.train_iters is not None:
            raise UserError("--rampup-batch-size needs --train-samples in place of --train-iters.")
        if self.global_batch_size is None:
            raise UserError("--rampup-batch-size needs a size to end at. Add --global-batch-size.")
        growth = self.global_batch_size - start
        if min(start, step) < 1 or min(samples, growth) < 0 or growth % step:
            raise UserError(
                f"--rampup-batch-size {start} {step} {samples} does not lead to "
                f"--global-batch-size {self.global_batch_size}. START plus a whole number of STEPs "
                "must equal it."
            )

    def check_split(self, data_size: int) -> None:
        """Refuse a batch that the data-parallel ranks cannot share in whole micro-batches.

        Smaller steps are left to `check_step`, since a run may resume on more ranks after them.
        """
        if self.steps:
            self.check_step(self.full_size, data_size)
        self._check_share("--global-batch-size", self.full_size, data_size)
        if self.rampup_batch_size and self.rampup_batch_size[0] < self.full_size:
            start, step, _ = self.rampup_batch_size
            self._check_share("the START of --rampup-batch-size", start, data_size)
            self._check_share("the STEP of --rampup-batch-size", step, data_size)

    def check_step(self, size: int, data_size: int) -> None:
        self._check_share("a SIZE of --step-batch-size-schedule", size, data_size)

    @property
    def _largest_step(self) -> int | None:
        return max((step.size for step in self.steps), default=None)

    def _steps_begun(self, consumed_samples: int) -> int:
        return bisect.bisect(self.steps, consumed_samples, key=attrgetter("start"))

    def _check_share(self, name: str, size: int, data_size: int) -> None:
        micro = self.micro_batch_size
        if size % (micro * data_size):
            fix = f"Make it {round_up(size, micro * data_size)}"
            if size % data_size == 0:
                fix += f", or use --micro-batch-size {nearest_divisor(size // data_size, micro)}"
            raise UserError(
                f"{name} is {size}, which is no multiple of --micro-batch-size {micro} x "
                f"{counted(data_size, 'data-parallel rank')}. {fix}."
            )


def _iteration_range(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d{1,15})\s*-\s*(\d{1,15})\s*", text.replace("_", ""))
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise UserError(
            f"--skip-train-iteration-range {text!r} is not FIRST-LAST with 1 <= FIRST <= LAST. "
            "Write ranges like 100-120 300-300."
        )
    return int(match[1]), int(match[2])
