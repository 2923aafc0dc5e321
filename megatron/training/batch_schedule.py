"""Which samples each iteration trains on, through growing batches, skipped ranges and resumes."""

import bisect
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

from megatron.config.batch import BatchConfig
from megatron.data.files import JSON
from megatron.optim.learning_rate import Unit
from megatron.training.rollbacks import Rollback


class BatchSpan(NamedTuple):
    """Iterations with equal batches, one after another in the stream."""

    #: How many iterations and samples came before it.
    iterations: int
    samples: int
    batch_size: int
    #: How many of those samples were skipped, and the last iteration of the last skipped range.
    dropped: int
    skipped_through: int
    #: The cyclic order depends on these.
    micro_batch_size: int
    data_parallel_size: int
    seq_length: int
    #: The samples that one of these counts for in the learning rate's schedule. It changes with
    #: the length, so that a schedule in tokens or in iterations keeps its pace.
    pace: float = 1


@dataclass(frozen=True)
class BatchSchedule:
    """The positions in the sample stream that each iteration covers, past and future."""

    spans: tuple[BatchSpan, ...] = ()
    last_iteration: int = 0
    #: No batch after the history touches the samples that these skip.
    rollbacks: tuple[Rollback, ...] = ()

    def knows(self, iteration: int) -> bool:
        """Whether it has an iteration's batch. A run that was taken over may lack early ones."""
        return not (self.spans and 0 < iteration <= self.spans[0].iterations)

    def span(self, iteration: int) -> BatchSpan:
        number = bisect.bisect_left(self.spans, iteration, key=lambda each: each.iterations)
        return self.spans[number - 1]

    def samples(self, iteration: int) -> range:
        """An iteration's positions in the stream. Iterations count from 1."""
        span = self.span(iteration)
        end = span.samples + (iteration - span.iterations) * span.batch_size
        return range(end - span.batch_size, end)

    def consumed(self, iteration: int) -> int:
        """The position in the stream after an iteration, so skipped samples count."""
        return self.samples(iteration).stop if iteration else 0

    def trained(self, iteration: int) -> int:
        """Like `consumed`, without the skipped samples."""
        return self.consumed(iteration) - self.span(iteration).dropped if iteration else 0

    def consumed_tokens(self, iteration: int) -> int:
        return self._tokens(self.consumed, iteration)

    def trained_tokens(self, iteration: int) -> int:
        return self._tokens(self.trained, iteration)

    def paced(self, iteration: int) -> float:
        """Like `trained`, with each sample at its pace."""
        return sum(count * span.pace for span, count in self._by_stage(self.trained, iteration))

    @cached_property
    def stages(self) -> list[BatchSpan]:
        """The first span, and each that starts another sequence length."""
        return [next(spans) for _, spans in itertools.groupby(self.spans, lambda s: s.seq_length)]

    def until(self, iteration: int) -> Self:
        spans = tuple(span for span in self.spans if span.iterations < iteration)
        return replace(self, spans=spans, last_iteration=iteration)

    def continued(
        self, batch: BatchConfig, data_parallel_size: int, unit: Unit = "samples"
    ) -> Self:
        """This history, and after it the rest of the run that `batch` describes.

        `unit` is that in which the learning rate's schedule is measured.
        """
        spans, done = list(self.spans), self.last_iteration
        position, dropped, skipped_through = self.consumed(done), 0, 0
        if spans:
            dropped, skipped_through = spans[-1].dropped, spans[-1].skipped_through
        length, pace = batch.seq_length, self._pace(batch, unit)
        # Flags in tokens must count the samples of other lengths as they were.
        surplus = self.trained_tokens(done) - self.trained(done) * length
        lead = self.consumed_tokens(done) // length - position if batch.steps else 0
        skips = [(a, b) for a, b in batch.skip_ranges() if b > max(done, skipped_through)]
        while True:
            if skips and skips[0][0] <= done + 1:
                _, last = skips.pop(0)
                batches = last - max(done, skipped_through)
                end = _position_after(batch, position + lead, batches) - lead
                position, dropped, skipped_through = end, dropped + end - position, last
            size, trained = batch.size_after(position + lead), position - dropped
            gap = min(
                ((r.start, r.stop) for r in self.rollbacks if r.stop > position), default=None
            )
            if gap and gap[0] < position + size:
                position, dropped = gap[1], dropped + gap[1] - position
                continue
            count = _iterations_left(batch, done, trained, trained * length + surplus, size)
            if count <= 0:
                return replace(self, spans=tuple(spans), last_iteration=done)
            if batch.steps:
                batch.check_step(size, data_parallel_size)
            if gap:
                count = min(count, (gap[0] - position) // size)
            count = _equal_batches(
                batch, position + lead, min(count, skips[0][0] - 1 - done) if skips else count
            )
            layout = batch.micro_batch_size, data_parallel_size
            span = BatchSpan(done, position, size, dropped, skipped_through, *layout, length, pace)
            if not (spans and span[2:] == spans[-1][2:]):
                spans.append(span)
            done, position = done + count, position + count * size

    def to_json(self) -> JSON:
        return [span._asdict() for span in self.spans]

    @classmethod
    def from_json(cls, stored: JSON, last_iteration: int) -> Self:
        return cls(tuple(BatchSpan(**each) for each in stored), last_iteration)

    def _pace(self, batch: BatchConfig, unit: Unit) -> float:
        """The pace of the batches that follow this history."""
        if not self.spans:
            return 1
        last = self.spans[-1]
        if last.seq_length == batch.seq_length or unit == "samples":
            return last.pace
        if unit == "tokens":
            return last.pace * batch.seq_length / last.seq_length
        return last.pace * last.batch_size / batch.full_size

    def _tokens(self, samples: Callable[[int], int], iteration: int) -> int:
        return sum(count * span.seq_length for span, count in self._by_stage(samples, iteration))

    def _by_stage(
        self, samples: Callable[[int], int], iteration: int
    ) -> list[tuple[BatchSpan, int]]:
        """Each stage that has begun by an iteration, and how many of those `samples` it has."""
        begun = [span for span in self.stages if span.iterations < iteration]
        bounds = [0, *(samples(span.iterations) for span in begun[1:]), samples(iteration)]
        return [(span, bounds[n + 1] - bounds[n]) for n, span in enumerate(begun)]


def _iterations_left(batch: BatchConfig, done: int, trained: int, tokens: int, size: int) -> int:
    """How many batches of this size the run has left. Skipped samples do not shorten it."""
    limits = [] if batch.train_iters is None else [batch.train_iters - done]
    if batch.train_samples is not None:
        # Under a schedule of steps, Megatron completes a last partial batch.
        limits.append((batch.train_samples - trained + (size - 1) * bool(batch.steps)) // size)
    if batch.train_tokens is not None:
        limits.append((batch.train_tokens - tokens) // (size * batch.seq_length))
    return min(limits, default=0)


def _equal_batches(batch: BatchConfig, position: int, at_most: int) -> int:
    """How many batches from here on have the size of the first."""
    size = batch.size_after(position)
    if step := batch.next_step(position):
        return min(at_most, -((position - step.start) // size))
    return bisect.bisect(range(at_most), size, key=lambda n: batch.size_after(position + n * size))


def _position_after(batch: BatchConfig, position: int, batches: int) -> int:
    while batches:
        count = _equal_batches(batch, position, batches)
        position, batches = position + count * batch.size_after(position), batches - count
    return position
