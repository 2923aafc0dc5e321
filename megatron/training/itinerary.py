"""Which samples each iteration trains on, through ramp-up, skipped ranges and resumes."""

import bisect
from dataclasses import dataclass
from typing import NamedTuple, Self

from megatron.config.batch import BatchConfig
from megatron.data.files import JSON


class Stretch(NamedTuple):
    """Iterations with equal batches, one after another in the stream."""

    #: How many iterations and samples came before it.
    iterations: int
    samples: int
    batch_size: int
    #: Of those samples, how many were skipped, and the end of the last range that skipped any.
    dropped: int
    skipped_through: int
    #: The cyclic order depends on these.
    micro_batch_size: int
    data_parallel_size: int


@dataclass(frozen=True)
class Itinerary:
    stretches: tuple[Stretch, ...] = ()
    last_iteration: int = 0

    def stretch(self, iteration: int) -> Stretch:
        number = bisect.bisect_left(self.stretches, iteration, key=lambda each: each.iterations)
        return self.stretches[number - 1]

    def samples(self, iteration: int) -> range:
        """Positions in the stream. Iterations count from 1."""
        stretch = self.stretch(iteration)
        end = stretch.samples + (iteration - stretch.iterations) * stretch.batch_size
        return range(end - stretch.batch_size, end)

    def consumed(self, iteration: int) -> int:
        """The position in the stream after an iteration, so skipped samples count."""
        return self.samples(iteration).stop if iteration else 0

    def trained(self, iteration: int) -> int:
        """Like `consumed`, without the skipped samples."""
        return self.consumed(iteration) - self.stretch(iteration).dropped if iteration else 0

    def until(self, iteration: int) -> Self:
        return type(self)(tuple(s for s in self.stretches if s.iterations < iteration), iteration)

    def continued(self, batch: BatchConfig, data_parallel_size: int) -> Self:
        """This history, and after it the rest of the run that `batch` describes."""
        stretches, done = list(self.stretches), self.last_iteration
        position, dropped, skipped_through = self.consumed(done), 0, 0
        if stretches:
            dropped, skipped_through = stretches[-1].dropped, stretches[-1].skipped_through
        skips = [(a, b) for a, b in batch.skip_ranges() if b > max(done, skipped_through)]
        while True:
            if skips and skips[0][0] <= done + 1:
                _, last = skips.pop(0)
                end = _position_after(batch, position, last - max(done, skipped_through))
                position, dropped, skipped_through = end, dropped + end - position, last
            size = batch.size_after(position)
            count = _iterations_left(batch, done, position - dropped, size)
            if count <= 0:
                return type(self)(tuple(stretches), done)
            count = _equal_batches(
                batch, position, min(count, skips[0][0] - 1 - done) if skips else count
            )
            layout = batch.micro_batch_size, data_parallel_size
            stretch = Stretch(done, position, size, dropped, skipped_through, *layout)
            if not (stretches and stretch[2:] == stretches[-1][2:]):
                stretches.append(stretch)
            done, position = done + count, position + count * size

    def to_json(self) -> JSON:
        return [stretch._asdict() for stretch in self.stretches]

    @classmethod
    def from_json(cls, stored: JSON, last_iteration: int) -> Self:
        return cls(tuple(Stretch(**each) for each in stored), last_iteration)


def _iterations_left(batch: BatchConfig, done: int, trained: int, size: int) -> int:
    """Skipped samples do not shorten the run."""
    limits = [] if batch.train_iters is None else [batch.train_iters - done]
    if batch.train_samples is not None:
        limits.append((batch.train_samples - trained) // size)
    if batch.train_tokens is not None:
        limits.append((batch.train_tokens // batch.seq_length - trained) // size)
    return min(limits, default=0)


def _equal_batches(batch: BatchConfig, position: int, at_most: int) -> int:
    """How many batches from here on have the size of the first."""
    size = batch.size_after(position)
    return bisect.bisect(range(at_most), size, key=lambda n: batch.size_after(position + n * size))


def _position_after(batch: BatchConfig, position: int, batches: int) -> int:
    while batches:
        count = _equal_batches(batch, position, batches)
        position, batches = position + count * batch.size_after(position), batches - count
    return position
