"""What the loop hands to each report."""

import math
from dataclasses import dataclass

from megatron.config.blends import Split
from megatron.optim.optimizer import StepStats


@dataclass(frozen=True)
class Iteration:
    """What one iteration did."""

    number: int
    consumed_samples: int
    batch_size: int
    seq_length: int
    stats: StepStats
    #: These two are for the next update, as in Megatron's log.
    learning_rate: float
    loss_scale: float | None
    weight_norm: float | None
    #: The whole iteration without validation and saving, and its parts, on the host's clock.
    seconds: float
    timers: dict[str, float]
    #: The means of what the layers and the algorithm have recorded.
    metrics: dict[str, float]
    #: By rank: its seconds without those in which it waited for another. Under NCCL most are NaN.
    #: Among several ranks they are those of the iteration before.
    busy_seconds: list[float]
    #: The most memory of any rank since the start.
    peak_memory_bytes: int
    #: Under --decoupled-lr, that rate for the next update.
    decoupled_learning_rate: float | None = None

    @property
    def tokens(self) -> float:
        """Those trained on. A run whose samples are not full rows records their real size."""
        return self.batch_size * self.metrics.get("tokens_per_sample", self.seq_length)

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds


@dataclass(frozen=True)
class Evaluation:
    """The result of evaluating one group of data."""

    split: Split
    #: The group's name, or else the split's.
    name: str
    when: str
    iteration: int
    consumed_samples: int
    loss: float
    metrics: dict[str, float]

    @property
    def perplexity(self) -> float:
        return math.exp(min(self.loss, 20))


class Report:
    """A receiver of a run's progress."""

    def iteration(self, record: Iteration) -> None:
        """Called after every iteration."""

    def evaluation(self, record: Evaluation) -> None:
        """Called after each group's evaluation."""

    def validated(self) -> None:
        """Called after an iteration's validation, if one was due, and before its save."""

    def hurry(self) -> None:
        """Called if a signal or a time limit ends the run, so that closing must be quick."""
