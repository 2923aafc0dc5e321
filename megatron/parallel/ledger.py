"""Which messages a rank has entered, so that a hung job can tell who keeps the others waiting.

All ranks of a group post the same messages in the same order, so a count says how far each has
come. Under NCCL the host's count says nothing: it runs ahead of a hung GPU, and posts what the
others post. So each message leaves an event on the stream that computes, and counts as entered
only once the GPU has passed that. The events hold no time, and are read only after a hang.
"""

import itertools
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

import torch

#: CUDA blocks a host that is about a thousand launches ahead, so older messages were entered.
_REMEMBERED = 2048

_Message = tuple["Channel", str, torch.cuda.Event | None]


class Progress(NamedTuple):
    """How far one rank has come."""

    #: By channel: how many messages it has entered, and the kind of the last.
    entered: Mapping[str, tuple[int, str]]
    #: The first message that its host has posted and its GPU has not reached.
    unreached: str | None = None


class Ledger:
    """The messages of one rank. The watchdog reads it from another thread."""

    def __init__(self) -> None:
        self._channels: dict[str, Channel] = {}
        self._recent: deque[_Message] = deque(maxlen=_REMEMBERED)

    def channel(self, name: str, stream: torch.cuda.Stream | None = None) -> "Channel":
        """The channel of this name, on which its ranks must agree. Its events go on `stream`."""
        return self._channels.setdefault(name, Channel(name, self._recent, stream))

    def progress(self) -> Progress:
        recent = list(self._recent)
        reached = list(itertools.takewhile(lambda message: _has_passed(message[2]), recent))
        counts = {channel: channel.posted for channel in self._channels.values()}
        unreached = None
        for channel, kind, _ in reversed(recent[len(reached) :]):
            unreached = _name_message(kind, counts[channel], channel.name)
            counts[channel] -= 1
        kinds = {channel: kind for channel, kind, _ in reached}
        entered = {each.name: (count, kinds.get(each, "message")) for each, count in counts.items()}
        return Progress(entered, unreached)


class Channel:
    """The messages of one group, or those between two neighbours in a pipeline."""

    def __init__(
        self, name: str, recent: deque[_Message], stream: torch.cuda.Stream | None
    ) -> None:
        self.name, self.posted, self._recent, self._stream = name, 0, recent, stream

    def post(self, kind: str) -> None:
        recent, event = self._recent, None
        if self._stream is not None:
            event = recent.popleft()[2] if len(recent) == _REMEMBERED else None
            event = event or torch.cuda.Event()
            event.record(self._stream)
        self.posted += 1
        recent.append((self, kind, event))


def find_laggards(ranks: Mapping[int, Progress]) -> dict[int, str]:
    """The ranks that others wait for and that wait for nobody, each with what it never entered."""
    kinds: dict[str, dict[int, str]] = {}
    for progress in ranks.values():
        for name, (count, kind) in progress.entered.items():
            kinds.setdefault(name, {})[count] = kind
    laggards = {}
    for rank, (entered, unreached) in ranks.items():
        counts = {name: count for name, (count, _) in entered.items()}
        behind = [name for name, count in counts.items() if count < max(kinds[name])]
        if behind and all(count == min(kinds[name]) for name, count in counts.items()):
            name, number = behind[0], counts[behind[0]] + 1
            missed = _name_message(kinds[name].get(number, "message"), number, name)
            laggards[rank] = unreached or missed
    return laggards


def _name_message(kind: str, number: int, channel: str) -> str:
    return f"the {kind} that is number {number:,} in {channel}"


def _has_passed(event: torch.cuda.Event | None) -> bool:
    try:
        return event is None or event.query()
    except RuntimeError:  # a GPU that has failed refuses every call
        return False
