"""The numbered samples of a split."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from megatron.config.errors import UserError
from megatron.data.blend import Blend, normalize
from megatron.data.history import History, Phase, SourceRecord, cannot_continue
from megatron.data.indexed import IndexedDataset
from megatron.data.source import Sampling, Source


class SampleStream(Protocol):
    """Samples that can be read by their number."""

    def __len__(self) -> int: ...

    def read(self, items: NDArray[np.int64]) -> NDArray[np.int64]:
        """The given items: [len(items), seq_length + 1]. Past its length the stream repeats."""


@dataclass(frozen=True)
class Part:
    """An ingredient of a blend, opened."""

    dataset: IndexedDataset
    documents: range
    weight: float


class BlendedStream:
    """A blend of sources that continues a history, which is empty for a new run.

    Changed weights or sources start a new phase at the history's end, and in it each source goes
    on from its position. Earlier items stay what they were.
    """

    def __init__(
        self, parts: Sequence[Part], target: int, margin: float, sampling: Sampling, past: History
    ) -> None:
        """Each source gets an index for `margin` times its share of `target` samples."""
        self._sampling, self._past = sampling, past
        self._records = list(past.sources)
        self._sources: dict[int, Source] = {}
        self._blends: dict[int, Blend] = {}
        numbers = [self._adopt(part) for part in parts]
        self._phases = self._continue_phases(numbers, normalize([part.weight for part in parts]))
        self.phase = self._phases[-1]
        self.sources = [self._sources[number] for number in self.phase.sources]

        # A cyclic order permutes the whole stream, so a longer run cycles instead of growing it.
        if past.dataloader_type == "cyclic" and past.phases:
            self._length = past.length
        else:
            self._length = max(target, past.consumed + 1)
            self._grow_sources(margin)
        self._current_blend = self._blend(len(self._phases) - 1)

    def __len__(self) -> int:
        return self._length

    def read(self, items: NDArray[np.int64]) -> NDArray[np.int64]:
        items = np.asarray(items, np.int64) % self._length
        samples = np.empty((len(items), self._sampling.seq_length + 1), np.int64)
        phases = np.searchsorted([phase.start for phase in self._phases], items, "right") - 1
        if (phases < 0).any():
            raise UserError("those samples were --mock-data. Add that flag to see them.")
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
        taken = self._current_blend.taken(items)
        return [offset + count for offset, count in zip(self.phase.offsets, taken, strict=True)]

    def history(self, consumed: int) -> History:
        records = list(self._records)
        for number, position in zip(self.phase.sources, self.positions(consumed), strict=True):
            plan = list(self._sources[number].plan)
            records[number] = replace(records[number], indexes=plan, position=position)
        return replace(
            self._past, consumed=consumed, length=len(self), sources=records, phases=self._phases
        )

    def _adopt(self, part: Part) -> int:
        """Open a part as the source that it was before, or as a new one. Returns its number."""
        dataset, documents = part.dataset, part.documents
        relatives = [
            (number, record)
            for number, record in enumerate(self._past.sources)
            if record.fingerprint == dataset.fingerprint
        ]
        same = [number for number, record in relatives if record.documents == documents]
        if not same:
            _refuse_overlap(part, [record.documents for _, record in relatives])
        # A blend may name the same data twice, and each mention has a position of its own.
        number = next((n for n in same if n not in self._sources), len(self._records))
        prefix = str(dataset.prefix.absolute())
        if number == len(self._records):
            bounds = documents.start, documents.stop
            self._records.append(SourceRecord(prefix, dataset.fingerprint, *bounds, [], 0))
        record = self._records[number] = replace(self._records[number], prefix=prefix)
        self._sources[number] = Source(dataset, documents, self._sampling, record.indexes)
        return number

    def _continue_phases(self, sources: list[int], shares: list[float]) -> list[Phase]:
        past = self._past
        if past.phases and _is_same_blend(past.phases[-1], sources, shares):
            return past.phases
        if past.dataloader_type == "cyclic" and past.consumed:
            raise cannot_continue(
                "the training data changed, and --dataloader-type cyclic has no position in it",
                "Use the checkpoint's data and weights",
            )
        offsets = [self._records[number].position for number in sources]
        earlier = [phase for phase in past.phases if phase.start < past.consumed]
        return [*earlier, Phase(past.consumed, sources, shares, offsets)]

    def _grow_sources(self, margin: float) -> None:
        """Index enough samples of each source. A blend never takes more than a rounded share."""
        phase = self.phase
        items = self._length - phase.start
        for source, share, offset in zip(self.sources, phase.shares, phase.offsets, strict=True):
            source.grow_to(offset + math.ceil(items * share * margin))
        if len(self.sources) == 1:
            self._length = phase.start + len(self.sources[0]) - phase.offsets[0]

    def _blend(self, number: int) -> Blend:
        if number not in self._blends:
            phase = self._phases[number]
            end = [*(later.start for later in self._phases[1:]), self._length][number]
            self._blends[number] = Blend(phase.shares, end - phase.start, self._sampling.cache)
        return self._blends[number]

    def _source(self, number: int) -> Source:
        """A source by its number. One that has left the blend is opened only to replay it."""
        if number not in self._sources:
            record = self._records[number]
            dataset = IndexedDataset(Path(record.prefix))
            if dataset.fingerprint != record.fingerprint:
                raise UserError(
                    f"{record.prefix} has changed since those samples were read. Restore it."
                )
            self._sources[number] = Source(
                dataset, record.documents, self._sampling, record.indexes
            )
        return self._sources[number]


def _is_same_blend(phase: Phase, sources: list[int], shares: list[float]) -> bool:
    """Whether a phase has these sources and shares, in any order."""
    before = dict(zip(phase.sources, phase.shares, strict=True))
    return set(before) == set(sources) and all(
        math.isclose(before[source], share) for source, share in zip(sources, shares, strict=True)
    )


def _refuse_overlap(part: Part, earlier: list[range]) -> None:
    now = part.documents
    for before in earlier:
        if max(before.start, now.start) < min(before.stop, now.stop):
            raise cannot_continue(
                f"training would read documents {now.start}:{now.stop} of {part.dataset.prefix}, "
                f"but the checkpoint read {before.start}:{before.stop}",
                "Use the checkpoint's --split or ranges",
            )
