"""One rank's view of the job: its device and its groups."""

import contextlib
import dataclasses
import os
import sys
from collections.abc import Iterator, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FileStore, Store
from torch.distributed.rendezvous import rendezvous as stores_at

from megatron.config.errors import UserError, explain
from megatron.config.launch import Launch
from megatron.config.topology import Topology
from megatron.parallel.group import Group
from megatron.parallel.shared_memory import SharedMemory

__all__ = ["Store", "World", "rendezvous"]

#: Ranks may arrive far apart, when only some have index files to build.
_RENDEZVOUS_TIMEOUT = timedelta(hours=2)


class World:
    """Build it on every rank, after `rendezvous`. One process needs no rendezvous."""

    def __init__(
        self,
        topology: Topology,
        device: torch.device,
        backend: str = "gloo",
        timeout: timedelta = timedelta(minutes=30),
        shares_memory: bool = False,
    ) -> None:
        self.topology, self.device = topology, device
        self._backend, self._timeout, self._shares_memory = backend, timeout, shares_memory
        self.rank = dist.get_rank() if topology.size > 1 else 0
        self.is_last = self.rank == topology.size - 1
        everyone = [list(range(topology.size))]
        #: For Python values and agreement, so that none of it queues behind NCCL.
        self.control = self._join(everyone, backend="gloo")
        self.everyone = self._join(everyone)
        self.pipe = self._join(topology.groups("pipe"))
        self.data = self._sped_up(self._join(topology.groups("data")))
        self.tensor = self._sped_up(self._join(topology.groups("tensor")))

    def across_stages(self, pipe_ranks: Sequence[int]) -> Group:
        """This rank and its counterparts on some other pipeline ranks. Every rank must call it."""
        lines = [[line[i] for i in pipe_ranks] for line in self.topology.groups("pipe")]
        return self._sped_up(self._join(lines))

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Leave the block when every rank has, and fail on all ranks if it failed on any."""
        failure = None
        try:
            yield
        except (UserError, OSError) as error:
            failure = explain(error)
        if failure := next(filter(None, self.control.exchange(failure)), None):
            raise UserError(failure)

    def _join(self, lines: list[list[int]], backend: str | None = None) -> Group:
        if len(lines[0]) == 1:
            return Group()
        mine = Group()
        for ranks in lines:
            made = dist.new_group(ranks, self._timeout, backend or self._backend)
            if self.rank in ranks:
                mine = Group(ranks.index(self.rank), len(ranks), made)
        return mine

    def _sped_up(self, group: Group) -> Group:
        if not self._shares_memory or group.size == 1:
            return group
        memory = SharedMemory.connect(group.rank, group.size, group.exchange, self._timeout)
        return dataclasses.replace(group, shared_memory=memory)


def rendezvous(place: Launch) -> Store:
    """Meet the other ranks. Returns the key-value store that they share."""
    store = _open_store(place)
    store.set_timeout(_RENDEZVOUS_TIMEOUT)
    dist.init_process_group(
        "gloo",
        store=store,
        rank=place.rank,
        world_size=place.world_size,
        timeout=_RENDEZVOUS_TIMEOUT,
    )
    return store


def _open_store(place: Launch) -> Store:
    if place.meeting_file:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        return FileStore(str(place.meeting_file), place.world_size)
    try:
        attempts = stores_at("env://", place.rank, place.world_size, timeout=_RENDEZVOUS_TIMEOUT)
        return next(attempts)[0]
    except dist.DistError as error:
        raise UserError(
            f"rank {place.rank} could not meet the others: {str(error).splitlines()[0]}. "
            "Check MASTER_ADDR and MASTER_PORT."
        ) from None
