"""Python values over a tree of the ranks of a Gloo group.

torch's own gather connects the first rank to every other, and its all-gather takes a hop for each
rank. Here a rank talks only to its parent and its children, and 4,096 ranks are six hops deep.
"""

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")

_CHILDREN = 4


@dataclass(frozen=True)
class Tree:
    """One rank's place in a tree whose root is rank 0. All ranks make the same calls."""

    rank: int
    size: int
    process_group: dist.ProcessGroup

    def connect(self) -> None:
        """Opens this rank's connections, so that it notices if one of its peers dies."""
        greeting = torch.zeros(1, device="cpu")
        for child in self._children:
            dist.recv(greeting, group=self.process_group, group_src=child)
        if self.rank:
            dist.send(greeting, group=self.process_group, group_dst=self._parent)

    def combine(self, value: T, merge: Callable[[T, T], T]) -> T:
        """All ranks' values merged into one, in no particular order."""
        return self.broadcast(self._merge_upwards(value, merge))

    def gather(self, value: T) -> list[T]:
        """Every rank's value on rank 0, and nothing on the others."""
        # The ranks on the way pass on bytes, and so need not unpickle what they carry.
        pickles = self._merge_upwards({self.rank: pickle.dumps(value)}, lambda a, b: a | b)
        return [] if self.rank else [pickle.loads(pickles.pop(rank)) for rank in range(self.size)]

    def broadcast(self, value: T) -> T:
        """Rank 0's value."""
        message = self._receive(self._parent) if self.rank else pickle.dumps(value)
        for child in self._children:
            self._send(message, child)
        return pickle.loads(message) if self.rank else value

    def _merge_upwards(self, value: T, merge: Callable[[T, T], T]) -> T:
        for child in self._children:
            value = merge(value, pickle.loads(self._receive(child)))
        if self.rank:
            self._send(pickle.dumps(value), self._parent)
        return value

    @property
    def _parent(self) -> int:
        return (self.rank - 1) // _CHILDREN

    @property
    def _children(self) -> range:
        first = self.rank * _CHILDREN + 1
        return range(first, min(first + _CHILDREN, self.size))

    def _send(self, message: bytes | bytearray, peer: int) -> None:
        body = torch.frombuffer(bytearray(message), dtype=torch.uint8)
        for tensor in torch.tensor([len(message)], device="cpu"), body:
            dist.send(tensor, group=self.process_group, group_dst=peer)

    def _receive(self, peer: int) -> bytearray:
        length = torch.empty(1, dtype=torch.int64, device="cpu")
        dist.recv(length, group=self.process_group, group_src=peer)
        message = bytearray(int(length))
        body = torch.frombuffer(message, dtype=torch.uint8)
        dist.recv(body, group=self.process_group, group_src=peer)
        return message
