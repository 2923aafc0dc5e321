"""What the zero-shot tasks have in common."""

import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

from megatron.config.notices import log
from megatron.data.files import JSON
from megatron.data.tokenizer import Tokenizer
from megatron.inference.scoring import Score, Scorer

_SECONDS_BETWEEN_LINES = 30


class Task(Protocol):
    """A task's data and settings, which are read and checked before the model loads."""

    @property
    def notices(self) -> tuple[str, ...]: ...

    def run(self, scorer: Scorer, tokenizer: Tokenizer, length: int) -> "Result": ...


class Result(NamedTuple):
    """A task's figures, for --json and for reading."""

    figures: dict[str, JSON]
    #: The figures, and the settings that they depend on.
    summary: str
    #: The figures as Megatron writes them.
    megatrons: str

    def text(self) -> str:
        line = f" validation results on {self.figures['task']} | {self.megatrons}"
        rule = "-" * (len(line) + 1)
        return "\n".join([self.summary, rule, line, rule])


def with_progress(scores: Iterable[Score], total: int, unit: str) -> Iterator[Score]:
    printed = time.monotonic()
    for done, score in enumerate(scores, 1):
        if (now := time.monotonic()) - printed >= _SECONDS_BETWEEN_LINES:
            printed = now
            log.info(f"Scored {done:,} of {total:,} {unit}.")
        yield score
