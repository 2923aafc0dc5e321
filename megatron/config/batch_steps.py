"""Reads --step-batch-size-schedule."""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from megatron.config.errors import UserError

_FLAG = "--step-batch-size-schedule"
_AMOUNT = r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})(E\+?\d{1,2})?([KMBT]?)"
_MULTIPLES = {"": 1, "K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}
_MOST_STEPS, _LARGEST_SIZE = 1000, 1 << 24


class BatchStep(NamedTuple):
    """A global batch size, and the consumed samples from which it holds."""

    start: int
    size: int


def parse_steps(words: Sequence[str], seq_length: int) -> list[BatchStep]:
    """The steps, in order. A word may hold several, with spaces or commas between them."""
    entries = " ".join(words).replace(",", " ").split()
    if words and not 0 < len(entries) <= _MOST_STEPS:
        raise UserError(f"{_FLAG} has {len(entries)} steps, but must have 1 to {_MOST_STEPS}.")
    steps = sorted(_step(entry, seq_length) for entry in entries)
    if steps and steps[0].start:
        raise UserError(f"{_FLAG} has no size for the start of the run. Add a step 0:SIZE.")
    for step, following in itertools.pairwise(steps):
        if step.start == following.start:
            raise UserError(
                f"{_FLAG} starts the sizes {step.size} and {following.size} at the same sample, "
                f"{step.start:,}. Its thresholds count tokens: keep them --seq-length apart."
            )
    return steps


def _step(entry: str, seq_length: int) -> BatchStep:
    tokens, size = map(_amount, entry.partition(":")[::2])
    if tokens is None or size is None or not 1 <= size <= _LARGEST_SIZE:
        raise UserError(
            f"{_FLAG} {entry[:80]!r} is not TOKENS:SIZE with a SIZE from 1 to {_LARGEST_SIZE:,}. "
            "Write steps like 0:768 250B:1536."
        )
    return BatchStep(tokens // seq_length, size)


def _amount(text: str) -> int | None:
    """It goes through a float as in Megatron, where 4.1M is 4,099,999."""
    match = re.fullmatch(_AMOUNT, text.upper().replace("_", ""))
    return int(float(match[1] + (match[2] or "")) * _MULTIPLES[match[3]]) if match else None
