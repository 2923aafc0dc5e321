"""One rank's view of the job: its device and its groups."""

import dataclasses
from collections.abc import Sequence
from contextlib import AbstractContextManager
from datetime import timedelta

import torch
import torch.distributed as dist

from megatron.config.launch import Launch
from megatron.config.topology import Topology
from megatron.parallel.group import Group
from megatron.parallel.meeting import Meeting
from megatron.parallel.pulse import Pulse
from megatron.parallel.shared_memory import SharedMemory


class World:
    """Build it on every rank, after they have met. One process needs no meeting."""

    def __init__(
        self,
        topology: Topology,
        device: torch.device,
        backend: str = "gloo",
        timeout: timedelta = timedelta(minutes=30),
        shares_memory: bool = False,
        pulse: Pulse | None = None,
    ) -> None:
        self.topology, self.device, self.pulse = topology, device, pulse or Pulse()
        self._backend, self._timeout, self._shares_memory = backend, timeout, shares_memory
        self.rank = dist.get_rank() if topology.size > 1 else 0
        self.is_last = self.rank == topology.size - 1
        self._all_ranks = [list(range(topology.size))]
        #: For Python values and agreement, so that none of it queues behind NCCL.
        self.control = self._join(self._all_ranks, backend="gloo")
        self.everyone = self._join(self._all_ranks)
        self.pipe = self._join(topology.groups("pipe"))
        self.data = self._sped_up(self._join(topology.groups("data")))
        self.tensor = self._sped_up(self._join(topology.groups("tensor")))

    def across_stages(self, pipe_ranks: Sequence[int]) -> Group:
        """This rank and its counterparts on some other pipeline ranks. Every rank must call it."""
        lines = [[line[i] for i in pipe_ranks] for line in self.topology.groups("pipe")]
        return self._sped_up(self._join(lines))

    def background_control(self) -> Group:
        """Like `control`, for another thread. Every rank must call it."""
        return dataclasses.replace(self._join(self._all_ranks, backend="gloo"), pulse=Pulse())

    def together(self) -> AbstractContextManager[None]:
        return self.control.together()

    def _join(self, lines: list[list[int]], backend: str | None = None) -> Group:
        mine = Group(pulse=self.pulse)
        for ranks in lines if len(lines[0]) > 1 else []:
            with self.pulse.waiting():
                made = dist.new_group(ranks, self._timeout, backend or self._backend)
            if self.rank in ranks:
                mine = Group(ranks.index(self.rank), len(ranks), made, pulse=self.pulse)
        return mine

    def _sped_up(self, group: Group) -> Group:
        if not self._shares_memory or group.size == 1:
            return group
        memory = SharedMemory.connect(
            group.rank, group.size, group.exchange, self._timeout, self.pulse
        )
        return dataclasses.replace(group, shared_memory=memory)


def rendezvous(place: Launch) -> Meeting:
    meeting = Meeting(place, timedelta(minutes=30))
    meeting.await_arrivals()
    meeting.join()
    return meeting
