"""The numbered samples of a split."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from megatron.config.errors import UserError
from megatron.data.blend import Blend
from megatron.data.dataset import Dataset
from megatron.data.history import History, Phase, SourceRecord, cannot_continue
from megatron.data.source import Sampling, Source


class SampleStream(Protocol):
    """Samples that can be read by their number."""

    def __len__(self) -> int: ...

    def read(self, items: NDArray[np.int64]) -> NDArray[np.int64]:
        """The given items: [len(items), seq_length + 1]. Past its length the stream repeats."""


@dataclass(frozen=True)
class Part:
    """An ingredient of a blend, opened."""

    dataset: Dataset
    documents: range
    weight: float | None  # None weights it by its size.


class BlendedStream:
    """A blend of sources that continues a history, which is empty for a new run.

    Changed weights, sources or sequence length start a new phase at the history's end, and in it
    each source goes on from its position. Earlier items stay what they were, in length too.
    """

    def __init__(
        self, parts: Sequence[Part], target: int, is_blend: bool, sampling: Sampling, past: History
    ) -> None:
        """Index the parts for `target` samples. Megatron may take a lone part for a blend too."""
        self._sampling, self._past = sampling, past
        self._records = list(past.sources)
        self._latest: dict[str, list[int]] = defaultdict(list)  # by fingerprint
        for number in past.latest_records():
            self._latest[past.sources[number].fingerprint].append(number)
        self._sources: dict[int, Source] = {}
        self._blends: dict[int, Blend] = {}
        numbers = [self._adopt(part) for part in parts]
        opened = [self._sources[number] for number in numbers]
        # Without weights, megatron-core indexes one epoch of each source and deals those out.
        by_size = is_blend and sampling.ordering.is_core and parts[0].weight is None
        weights = [part.weight or each.tokens for part, each in zip(parts, opened, strict=True)]
        shares = [each.size for each in opened] if by_size else sampling.ordering.shares(weights)
        self._phases = self._continue_phases(numbers, [*shares])
        self.phase = self._phases[-1]
        self.sources = [self._sources[number] for number in self.phase.sources]

        # A cyclic order permutes the whole stream, so a longer run cycles instead of growing it.
        if past.dataloader_type == "cyclic" and past.phases:
            self._length = past.length
        else:
            items = max(target, past.consumed + 1) - self.phase.start
            self._length = self.phase.start + self._index_as_megatron(items, is_blend, by_size)
        self._current_blend = self._blend(len(self._phases) - 1)
        self._cover_length()

    def __len__(self) -> int:
        return self._length

    def read(self, items: NDArray[np.int64]) -> NDArray[np.int64]:
        items = np.asarray(items, np.int64) % self._length
        phases = np.searchsorted([phase.start for phase in self._phases], items, "right") - 1
        if (phases < 0).any():
            raise UserError("those samples were --mock-data. Add that flag to see them.")
        # No batch spans a change of length.
        first = self._phases[phases[0]] if len(items) else self.phase
        samples = np.empty((len(items), self._records[first.sources[0]].seq_length + 1), np.int64)
        for number in np.unique(phases).tolist():
            phase, rows = self._phases[number], np.flatnonzero(phases == number)
            slots, positions = self._blend(number).locate(items[rows] - phase.start).T
            for slot in np.unique(slots).tolist():
                source, chosen = self._source(phase.sources[slot]), slots == slot
                samples[rows[chosen]] = source.read(positions[chosen] + phase.offsets[slot])
        return samples

    def positions(self, consumed: int) -> list[int]:
        """How far each current source is once `consumed` items are read."""
        items = min(consumed, self._length) - self.phase.start
        return self._after(self._current_blend.taken(max(items, 0)))

    def estimated_positions(self, consumed: int) -> list[int]:
        """`positions` to within a sample or so, which never takes long."""
        items = min(consumed, self._length) - self.phase.start
        return self._after(self._current_blend.estimate(max(items, 0)).tolist())

    def history(self, consumed: int) -> History:
        records = list(self._records)
        for number, position in zip(self.phase.sources, self.positions(consumed), strict=True):
            plan = list(self._sources[number].plan)
            records[number] = replace(records[number], indexes=plan, position=position)
        past = replace(self._past, seq_length=self._sampling.seq_length, consumed=consumed)
        return replace(past, length=len(self), sources=records, phases=self._phases)

    def _adopt(self, part: Part) -> int:
        """Open a part as the source that it was before, or as a new one. Returns its number."""
        dataset, documents = part.dataset, part.documents
        records, length = self._records, self._sampling.seq_length
        relatives = self._latest[dataset.fingerprint]
        same = [number for number in relatives if records[number].documents == documents]
        if not same:
            _refuse_overlap(part, [records[number].documents for number in relatives])
        # A blend may name the same data twice, and each mention has a position of its own.
        number = next((n for n in same if n not in self._sources), None)
        if number is None or records[number].seq_length != length:
            place = str(dataset.prefix), dataset.fingerprint, documents.start, documents.stop
            records.append(SourceRecord(*place, [], 0, length, continues=number))
            number = len(records) - 1
        self._open(number, dataset)
        return number

    def _open(self, number: int, dataset: Dataset) -> Source:
        """Open a record and those that it continues, and note where their data now lies."""
        prefix, earlier = str(dataset.prefix.absolute()), None
        record = self._records[number] = replace(self._records[number], prefix=prefix)
        if (before := record.continues) is not None:
            earlier = self._open(before, dataset), self._records[before].position
        sampling = replace(self._sampling, seq_length=record.seq_length)
        self._sources[number] = Source(dataset, record.documents, sampling, record.indexes, earlier)
        return self._sources[number]

    def _continue_phases(self, sources: list[int], shares: list[float]) -> list[Phase]:
        past = self._past
        if past.phases and past.phases[-1].has_blend(sources, shares):
            return past.phases
        if past.dataloader_type == "cyclic" and past.consumed:
            raise cannot_continue(
                "the training data changed, and --dataloader-type cyclic has no position in it",
                "Use the checkpoint's data and weights",
            )
        offsets = [self._records[number].position for number in sources]
        earlier = [phase for phase in past.phases if phase.start < past.consumed]
        return [*earlier, Phase(past.consumed, sources, shares, offsets)]

    def _index_as_megatron(self, items: int, is_blend: bool, by_size: bool) -> int:
        """Index what Megatron would for so many items of this phase. Returns the phase's length."""
        phase, ordering = self.phase, self._sampling.ordering
        for source, share, offset in zip(self.sources, phase.shares, phase.offsets, strict=True):
            if by_size:
                source.grow_to(source.size)
            else:
                source.grow_to(offset + (ordering.demand(items, share) if is_blend else items))
        # A cyclic order depends on the stream's length, so there it must be Megatron's.
        if is_blend and ordering.adds_up_shares and self._past.dataloader_type == "cyclic":
            if by_size:
                return min(items, sum(source.size for source in self.sources))
            return ordering.blend_length(items, phase.shares)
        if len(self.sources) == 1:
            return max(items, len(self.sources[0]) - phase.offsets[0])
        return items

    def _cover_length(self) -> None:
        """Where Megatron would run out of a source, it gets another index."""
        bounds = self._after(self._current_blend.at_most(self._length - self.phase.start).tolist())
        if any(len(each) < bound for each, bound in zip(self.sources, bounds, strict=True)):
            for source, end in zip(self.sources, self.positions(self._length), strict=True):
                source.grow_to(end)

    def _after(self, taken: list[int]) -> list[int]:
        return [offset + count for offset, count in zip(self.phase.offsets, taken, strict=True)]

    def _blend(self, number: int) -> Blend:
        if number not in self._blends:
            phase, saved = self._phases[number], None
            if phase is self.phase:
                pairs = zip(phase.sources, phase.offsets, strict=True)
                saved = [self._records[source].position - offset for source, offset in pairs]
            blend = Blend(phase.shares, saved)
            if self._past.dataloader_type == "cyclic":  # It has a single phase.
                blend.tabulate(self._length - phase.start, self._sampling.cache)
            self._blends[number] = blend
        return self._blends[number]

    def _source(self, number: int) -> Source:
        """A source by its number. One that has left the blend is opened only to replay it."""
        if number not in self._sources:
            record = self._records[number]
            dataset = Dataset(Path(record.prefix), self._sampling.cache)
            if dataset.fingerprint != record.fingerprint:
                raise UserError(
                    f"{record.prefix} has changed since those samples were read. Restore it."
                )
            self._open(number, dataset)
        return self._sources[number]


def _refuse_overlap(part: Part, earlier: list[range]) -> None:
    now = part.documents
    for before in earlier:
        if max(before.start, now.start) < min(before.stop, now.stop):
            raise cannot_continue(
                f"training would read documents {now.start}:{now.stop} of {part.dataset.prefix}, "
                f"but the checkpoint read {before.start}:{before.stop}",
                "Use the checkpoint's --split or ranges",
            )
