"""Each schedule is a pure function from the pipeline's shape to the order of a rank's work."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from megatron.config.divisors import round_up
from megatron.config.parallel import ScheduleName
from megatron.pipeline.actions import Action, Pass

#: A pass through a stage.
Work = tuple[Pass, int]
#: A rank's work without micro-batch numbers: each stage takes its micro-batches in order.
Pattern = list[Work]


@dataclass(frozen=True)
class Schedule:
    """A pipeline schedule for a given number of ranks and chunks."""

    name: ScheduleName
    ranks: int
    #: Stages on each rank.
    chunks: int = 1

    @property
    def stages(self) -> int:
        return self.ranks * self.chunks

    @property
    def splits_backward(self) -> bool:
        return self.name in ("zb-h1", "zb-v")

    def is_one_round_trip(self, micro_batches: int) -> bool:
        """Whether a step is one forward pass and one backward pass, with nothing left over."""
        return self.stages == micro_batches == 1 and not self.splits_backward

    def rank_of(self, stage: int) -> int:
        if self.name == "zb-v":
            return min(stage, self.stages - 1 - stage)
        return stage % self.ranks

    def stages_of(self, rank: int) -> list[int]:
        return [stage for stage in range(self.stages) if self.rank_of(stage) == rank]

    def orders(self, micro_batches: int, training: bool = True) -> list[Pattern]:
        """Each rank's `order`. Evaluation keeps only the forward passes."""
        of_ranks = (self.order(rank, micro_batches) for rank in range(self.ranks))
        return [[work for work in own if training or work[0] == "F"] for own in of_ranks]

    def order(self, rank: int, micro_batches: int) -> Pattern:
        """A rank's (pass, stage) pairs, without those of micro-batches that do not exist."""
        turns: defaultdict[Work, Iterator[int]] = defaultdict(itertools.count)
        pattern = _PATTERNS[self.name](self, rank, micro_batches)
        return [work for work in pattern if next(turns[work]) < micro_batches]

    def most_in_flight(self, rank: int, micro_batches: int) -> Counter[int]:
        """For each of a rank's stages, the most micro-batches that are ever under way in it."""
        change = {"F": 1, "W" if self.splits_backward else "B": -1}
        now: Counter[int] = Counter()
        most: Counter[int] = Counter()
        for kind, stage in self.order(rank, micro_batches):
            now[stage] += change.get(kind, 0)
            most[stage] = max(most[stage], now[stage])
        return most


def numbered(order: Pattern) -> list[Action]:
    turns: defaultdict[Work, Iterator[int]] = defaultdict(itertools.count)
    return [Action(*work, next(turns[work])) for work in order]


def _gpipe(schedule: Schedule, rank: int, count: int) -> Pattern:
    """All forwards, then all backwards (Huang et al., 2019)."""
    return _alternate([("F", rank)] * count, [("B", rank)] * count, lead=count)


def _one_f_one_b(schedule: Schedule, rank: int, count: int) -> Pattern:
    """Only as many forwards ahead as there are later stages (Narayanan et al., 2021)."""
    return _alternate([("F", rank)] * count, [("B", rank)] * count, schedule.ranks - 1 - rank)


def _interleaved(schedule: Schedule, rank: int, count: int) -> Pattern:
    """1F1B over several stages a rank, each taking one round of micro-batches at a time."""
    ranks, stages = schedule.ranks, schedule.stages_of(rank)
    rounds = round_up(count, ranks) // ranks
    forwards: Pattern = [("F", stage) for stage in stages for _ in range(ranks)]
    backwards: Pattern = [("B", stage) for _, stage in reversed(forwards)]
    lead = 2 * (ranks - 1 - rank) + (schedule.chunks - 1) * ranks
    return _alternate(forwards * rounds, backwards * rounds, lead)


def _zero_bubble_h1(schedule: Schedule, rank: int, count: int) -> Pattern:
    """1F1B, with weight gradients `rank` micro-batches late, to fill its tail (Qi et al., 2023)."""
    f, b, w = _passes(rank)
    return f * (schedule.ranks - 1 - rank) + (f + b) * rank + (f + b + w) * count


def _zero_bubble_v(schedule: Schedule, rank: int, count: int) -> Pattern:
    """The model runs down the ranks and up again, so none waits in between (Qi et al., 2024)."""
    (f_down, b_down, w_down), (f_up, b_up, w_up) = map(_passes, schedule.stages_of(rank))
    down, up = f_down + b_down + w_down, f_up + b_up + w_up
    ranks, depth = schedule.ranks, schedule.ranks - rank
    warm_up = f_down * (2 * depth - 1) + (f_up + f_down) * rank + up * depth
    steady = (down + up) * max(count - ranks, ranks - 1)
    cool_down = (b_down + b_up) * rank + (b_down + w_down) * depth + (w_up + w_down) * rank
    return warm_up + steady + cool_down


def _passes(stage: int) -> tuple[Pattern, Pattern, Pattern]:
    return [("F", stage)], [("B", stage)], [("W", stage)]


def _alternate(forwards: Pattern, backwards: Pattern, lead: int) -> Pattern:
    """`lead` forwards, then one of each in turn, then the remaining backwards."""
    steady = [work for pair in zip(forwards[lead:], backwards, strict=False) for work in pair]
    return forwards[:lead] + steady + backwards[len(steady) // 2 :]


_PATTERNS: dict[ScheduleName, Callable[[Schedule, int, int], Pattern]] = {
    "gpipe": _gpipe,
    "1f1b": _one_f_one_b,
    "interleaved": _interleaved,
    "zb-h1": _zero_bubble_h1,
    "zb-v": _zero_bubble_v,
}
