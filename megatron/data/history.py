"""What a checkpoint keeps about the training data: enough to continue it, and to replay it."""

import math
from dataclasses import dataclass, field
from typing import Self

from megatron.config.data import SampleOrder
from megatron.config.errors import UserError
from megatron.config.fields import flag_name
from megatron.data.files import JSON
from megatron.data.order import Epochs

_VERSION = 3


@dataclass(frozen=True)
class SourceRecord:
    """A source's saved state. Its fingerprint and documents identify it, not its prefix.

    Each new sequence length gives a source a new record, which continues the one before.
    """

    prefix: str
    fingerprint: str
    first_document: int
    end_document: int
    indexes: list[Epochs]
    position: int  # samples consumed
    seq_length: int
    continues: int | None = None  # a position in `History.sources`

    @property
    def documents(self) -> range:
        return range(self.first_document, self.end_document)


@dataclass(frozen=True)
class Phase:
    """A part of the stream with one blend, from item `start` until the next phase."""

    start: int
    sources: list[int]  # positions in `History.sources`
    shares: list[float]  # fractions, or for a blend by size the samples in an epoch of each
    offsets: list[int]  # each source's position when the phase starts

    def has_blend(self, sources: list[int], shares: list[float]) -> bool:
        """Whether it has these sources and shares, in any order."""
        own = dict(zip(self.sources, self.shares, strict=True))
        return set(own) == set(sources) and all(
            math.isclose(own[source], share) for source, share in zip(sources, shares, strict=True)
        )


@dataclass(frozen=True)
class History:
    """The state of the training data that a checkpoint stores."""

    seed: int
    seq_length: int  # the latest
    dataloader_type: str
    sample_order: SampleOrder = "bigscience"  # Version 1 knew no other.
    consumed: int = 0
    length: int = 0
    sources: list[SourceRecord] = field(default_factory=list)
    phases: list[Phase] = field(default_factory=list)

    def to_json(self) -> JSON:
        # `asdict` would take seconds over the sources of a large blend, at every save.
        sources = [
            vars(source) | {"indexes": [dict(vars(each)) for each in source.indexes]}
            for source in self.sources
        ]
        phases = [dict(vars(phase)) for phase in self.phases]
        return {"version": _VERSION, **vars(self), "sources": sources, "phases": phases}

    @classmethod
    def from_json(cls, stored: JSON) -> Self:
        fields = dict(stored)
        if fields.pop("version") > _VERSION:
            raise UserError("a newer megatron3d wrote this checkpoint. Upgrade to resume it.")
        fields["phases"] = [Phase(**phase) for phase in stored["phases"]]
        # Before version 3 a run had one length.
        sources = ({"seq_length": stored["seq_length"]} | each for each in stored["sources"])
        fields["sources"] = [
            SourceRecord(**source | {"indexes": [Epochs(**each) for each in source["indexes"]]})
            for source in sources
        ]
        return cls(**fields)

    def origin(self, number: int) -> int:
        """The first record of the source that has this one."""
        earlier = self.sources[number].continues
        return number if earlier is None else self.origin(earlier)

    def latest_records(self) -> list[int]:
        """The last record of each source, in the order in which the sources joined."""
        return [*{self.origin(number): number for number in range(len(self.sources))}.values()]

    def require_same_order(self, current: "History") -> None:
        """Refuse flags that shuffle samples another way, which voids saved positions."""
        for name in ("seed", "dataloader_type", "sample_order"):
            before, now = getattr(self, name), getattr(current, name)
            if before != now:
                raise cannot_continue(
                    f"{flag_name(name)} is {now}, but the checkpoint read its data with {before}",
                    f"Use {flag_name(name)} {before}",
                )
        if self.dataloader_type == "cyclic" and self.seq_length != current.seq_length:
            raise cannot_continue(
                "--seq-length changed, and --dataloader-type cyclic has no position in the data",
                f"Use --seq-length {self.seq_length}",
            )


def cannot_continue(cause: str, fix: str) -> UserError:
    return UserError(
        f"{cause}, so samples would be repeated or missed. {fix}, or add --finetune to keep the "
        "weights and start the data afresh."
    )
