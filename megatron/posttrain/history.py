"""What a checkpoint keeps about its records: how far each file has been read, and in what order."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Self

from megatron.config.errors import UserError
from megatron.data.files import JSON
from megatron.data.history import Phase

_VERSION = 1


@dataclass(frozen=True)
class Bookmark:
    """A source's position. Its records' fingerprint and the part of them taken identify it."""

    fingerprint: str
    start: float
    end: float
    #: Samples consumed.
    position: int = 0


@dataclass(frozen=True)
class MixHistory:
    """The saved state of one stream, counted in samples."""

    consumed: int = 0
    sources: list[Bookmark] = field(default_factory=list)
    phases: list[Phase] = field(default_factory=list)

    def continued(
        self, wanted: Sequence[tuple[str, Bookmark]], shares: list[float]
    ) -> tuple[Self, list[int]]:
        """This history with a last phase that mixes the named sources, and their numbers."""
        sources, numbers = list(self.sources), list[int]()
        for name, bookmark in wanted:
            same = (n for n, each in enumerate(sources) if _is_same(each, bookmark, name))
            # A mix may name a file twice, and each mention has a position of its own.
            numbers.append(next((n for n in same if n not in numbers), len(sources)))
            sources += [bookmark] * (numbers[-1] == len(sources))
        if self.phases and self.phases[-1].has_blend(numbers, shares):
            return self, numbers
        start = self.consumed
        phase = Phase(start, numbers, shares, [sources[number].position for number in numbers])
        earlier = [each for each in self.phases if each.start < start]
        return replace(self, sources=sources, phases=[*earlier, phase]), numbers


@dataclass(frozen=True)
class RecordHistory:
    """The state of post-training's data that a checkpoint stores."""

    #: The flags that decide the order, with their values.
    order: dict[str, JSON]
    #: Whether records are dealt to the splits by their places, as the first release did.
    by_place: bool = False
    mixes: dict[str, MixHistory] = field(default_factory=dict)

    def to_json(self) -> JSON:
        return {"version": _VERSION, **asdict(self)}

    @classmethod
    def from_json(cls, stored: JSON) -> Self:
        if stored["version"] > _VERSION:
            raise UserError("a newer megatron3d wrote this checkpoint. Upgrade to resume it.")
        mixes = {
            name: MixHistory(
                mix["consumed"],
                [Bookmark(**each) for each in mix["sources"]],
                [Phase(**each) for each in mix["phases"]],
            )
            for name, mix in stored["mixes"].items()
        }
        return cls(stored["order"], stored["by_place"], mixes)

    def require_order(self, order: dict[str, JSON]) -> None:
        for flag, before in self.order.items():
            if (now := order.get(flag, before)) != before:
                raise cannot_continue(
                    f"{flag} is {now}, but the checkpoint read its records with {before}",
                    "Use the checkpoint's",
                )


def cannot_continue(cause: str, fix: str) -> UserError:
    return UserError(
        f"{cause}, so records would be repeated, missed or no longer held out. {fix}, or start a "
        "new run with the checkpoint as --pretrained-checkpoint."
    )


def _is_same(before: Bookmark, now: Bookmark, name: str) -> bool:
    """Whether two bookmarks are of one source. Refuses overlapping parts of the same records."""
    if before.fingerprint != now.fingerprint:
        return False
    if math.isclose(before.start, now.start) and math.isclose(before.end, now.end):
        return True
    if before.position and max(before.start, now.start) < min(before.end, now.end):
        raise cannot_continue(
            f"training would read the part {now.start:g}:{now.end:g} of {name}, but the checkpoint "
            f"read {before.start:g}:{before.end:g}",
            "Use the checkpoint's --split or ranges",
        )
    return False
