"""A set of ranks and the messages between them. A group of one needs no process group."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, Self, TypeVar

import torch.distributed as dist
from torch import Tensor

from megatron.config.errors import UserError, explain
from megatron.config.topology import Axis, Topology
from megatron.parallel.heartbeat import Heartbeat
from megatron.parallel.ledger import Channel, Ledger
from megatron.parallel.transport import AllToAll, Collectives, Gloo, Nccl, Wait
from megatron.parallel.tree import Tree

__all__ = ["LAYER_AXES", "Group", "LayerGroups", "Link", "Wait", "no_wait"]

T = TypeVar("T")


def no_wait() -> None:
    """The `Wait` of a message that did not have to travel."""


class Link(NamedTuple):
    """The connection to a neighbour in the pipeline."""

    transport: Nccl | Gloo
    #: The neighbour's rank in the transport's process group.
    peer: int
    channel: Channel


@dataclass(frozen=True)
class Group:
    """A process group and its collectives. Ranks count within it, and every reduction is a sum."""

    rank: int = 0
    size: int = 1
    process_group: dist.ProcessGroup | None = None
    transport: Collectives | None = None
    #: The links to pipeline neighbours, by their rank. Other groups have none.
    links: Mapping[int, Link] = field(default_factory=dict, compare=False)
    channel: Channel = field(default_factory=lambda: Ledger().channel("no group"), compare=False)
    heartbeat: Heartbeat = field(default_factory=Heartbeat, compare=False)
    #: A faster way than `transport` for sums and gathers.
    shortcut: Collectives | None = field(default=None, compare=False)
    _detours: list[Collectives] = field(default_factory=list, compare=False, init=False)

    def share(self, length: int) -> range:
        """This rank's equal part of a length."""
        assert length % self.size == 0
        part = length // self.size
        return range(self.rank * part, (self.rank + 1) * part)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        self.start_all_reduce(tensor)()
        return tensor

    def stack(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, along a new first axis."""
        stacked = tensor.new_empty(self.size, *tensor.shape)
        self.start_all_gather(stacked, tensor.contiguous())()
        return stacked

    def exchange(self, value: T) -> list[T]:
        """Every rank's Python value. In a large job, `combine` or `broadcast` costs far less."""
        return self._over_tree("exchange", lambda tree: tree.broadcast(tree.gather(value)), [value])

    def gather(self, value: T) -> list[T]:
        """Like `exchange`, but the ranks after the first get nothing."""
        return self._over_tree("gather", lambda tree: tree.gather(value), [value])

    def broadcast(self, value: T) -> T:
        """The first rank's Python value."""
        return self._over_tree("broadcast", lambda tree: tree.broadcast(value), value)

    def combine(self, value: T, merge: Callable[[T, T], T]) -> T:
        """All ranks' Python values merged into one, in no particular order."""
        return self._over_tree("exchange", lambda tree: tree.combine(value, merge), value)

    def barrier(self) -> None:
        self.combine(0, max)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Leave the block when every rank has, and fail on all ranks if it failed on any."""
        failure = None
        try:
            yield
        except UserError as error:
            failure = error
        except OSError as error:
            failure = UserError(explain(error))
        lowest = self.combine([(self.rank, failure)] if failure else [], _of_lowest_rank)
        if lowest:
            raise lowest[0][1]

    @contextlib.contextmanager
    def diverted(self, detour: Collectives) -> Iterator[None]:
        """Meanwhile the collectives on tensors go to `detour`, and no other rank hears of them."""
        self._detours.append(detour)
        try:
            yield
        finally:
            self._detours.pop()

    def start_all_reduce(self, tensor: Tensor) -> Wait:
        if self.transport is None:
            return no_wait
        return self._carrier("all-reduce").start_all_reduce(tensor)

    def start_reduce_scatter(self, flat: Tensor, own: Tensor | None = None) -> Wait:
        """Puts this rank's share of the sum in `own`, or else in its place in `flat`.

        The rest of `flat` is then undefined. Both may have any shape, but are contiguous.
        """
        if self.transport is None:
            return _copy(flat, own)
        own = self._own(flat) if own is None else own
        return self._carrier("reduce-scatter").start_reduce_scatter(flat, own)

    def start_all_gather(self, flat: Tensor, own: Tensor | None = None) -> Wait:
        """Fills `flat` with each rank's share: its `own`, or else what is in its place in `flat`.

        Both may have any shape, but are contiguous.
        """
        if self.transport is None:
            return _copy(own, flat)
        own = self._own(flat) if own is None else own
        return self._carrier("all-gather").start_all_gather(flat, own)

    def start_reduce_scatters(self, flats: Sequence[Tensor], owns: Sequence[Tensor]) -> Wait:
        """Several reduce-scatters as one message. A second would hold up a GPU's later kernels."""
        if len(flats) == 1:
            return self.start_reduce_scatter(flats[0], owns[0])
        return self._carrier("reduce-scatter").start_reduce_scatters(flats, owns)

    def start_all_gathers(self, flats: Sequence[Tensor], owns: Sequence[Tensor]) -> Wait:
        """Several all-gathers as one message."""
        if len(flats) == 1:
            return self.start_all_gather(flats[0], owns[0])
        return self._carrier("all-gather").start_all_gathers(flats, owns)

    def start_all_to_all(
        self, out: Tensor, rows: Tensor, receives: Sequence[int] = (), sends: Sequence[int] = ()
    ) -> Wait:
        """Deals `rows` out to the ranks in order, and fills `out` with theirs in order.

        Each rank is sent and gives so many rows, by default equal numbers. Both are contiguous.
        """
        if self.transport is None:
            return _copy(rows, out)
        assert isinstance(self.transport, AllToAll) and not self._detours
        self.channel.post("all-to-all")
        return self.transport.start_all_to_all(out, rows, receives, sends)

    def start_send(self, tensor: Tensor, peer: int) -> Wait:
        link = self.links[peer]
        link.channel.post("transfer")
        return link.transport.start_send(tensor, link.peer)

    def start_receive(self, tensor: Tensor, peer: int) -> Wait:
        link = self.links[peer]
        link.channel.post("transfer")
        return link.transport.start_receive(tensor, link.peer)

    def _over_tree(self, kind: str, message: Callable[[Tree], T], alone: T) -> T:
        if self.process_group is None:
            return alone
        self.channel.post(kind)
        tree = Tree(self.rank, self.size, self.process_group)
        return self.heartbeat.wait_for(partial(message, tree))

    def _carrier(self, kind: str) -> Collectives:
        """The transport or detour for one collective, which the ledger counts unless diverted."""
        if self._detours:
            return self._detours[-1]
        assert self.transport is not None
        self.channel.post(kind)
        return self.shortcut or self.transport

    def _own(self, flat: Tensor) -> Tensor:
        return flat.view(self.size, -1)[self.rank]


LAYER_AXES: tuple[Axis, ...] = "tp", "cp", "ep", "etp"


class LayerGroups(NamedTuple):
    """The groups among which a layer's work is shared."""

    tp: Group = Group()
    cp: Group = Group()
    ep: Group = Group()
    etp: Group = Group()

    @classmethod
    def unconnected(cls, topology: Topology) -> Self:
        """The first rank's, for layers that are built only to be looked at."""
        return cls(*(Group(0, topology.along(axis)) for axis in LAYER_AXES))


def _of_lowest_rank(a: list[tuple[int, T]], b: list[tuple[int, T]]) -> list[tuple[int, T]]:
    return sorted(a + b)[:1]


def _copy(source: Tensor | None, target: Tensor | None) -> Wait:
    """What a gather or a scatter comes to in a group of one."""
    if source is not None and target is not None:
        target.detach().view(-1).copy_(source.detach().view(-1))
    return no_wait
