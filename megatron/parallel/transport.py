"""How a group's messages travel through torch: over NCCL, or over Gloo."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron.parallel.heartbeat import Heartbeat

#: Returns once a message has arrived. Under NCCL the stream waits, not the host.
Wait = Callable[[], object]

# torch 2.13 deprecates the only names that 2.11 has.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
_COALESCED = (
    ("all_gather_single_coalesced", "allgather_into_tensor_coalesced"),
    ("reduce_scatter_single_coalesced", "reduce_scatter_tensor_coalesced"),
)


class Collectives(ABC):
    """The collectives that a transport starts. Each returns the call that waits for it."""

    @abstractmethod
    def start_all_reduce(self, tensor: Tensor) -> Wait: ...

    @abstractmethod
    def start_reduce_scatter(self, flat: Tensor, own: Tensor) -> Wait: ...

    @abstractmethod
    def start_all_gather(self, flat: Tensor, own: Tensor) -> Wait: ...

    def start_reduce_scatters(self, flats: Sequence[Tensor], owns: Sequence[Tensor]) -> Wait:
        return _all_of(list(map(self.start_reduce_scatter, flats, owns)))

    def start_all_gathers(self, flats: Sequence[Tensor], owns: Sequence[Tensor]) -> Wait:
        return _all_of(list(map(self.start_all_gather, flats, owns)))


class AllToAll(Collectives):
    """A transport that can also send each rank rows of its own."""

    @abstractmethod
    def start_all_to_all(
        self, out: Tensor, rows: Tensor, receives: Sequence[int], sends: Sequence[int]
    ) -> Wait: ...


def _all_of(waits: list[Wait]) -> Wait:
    return lambda: [wait() for wait in waits]


class Nccl(AllToAll):
    """Calls torch's NCCL backend itself, since the layers above it double a message's host time.

    A group is one communicator with one stream, so its messages run in the order of issue.
    """

    def __init__(self, group: dist.ProcessGroup, heartbeat: Heartbeat) -> None:
        self._backend: Any = group._get_backend(torch.device("cuda"))
        self._heartbeat = heartbeat
        heartbeat.waits_on_gpu = True
        self._gather_all, self._scatter_all = (
            getattr(group, new, None) or getattr(group, old) for new, old in _COALESCED
        )

    def start_all_reduce(self, tensor: Tensor) -> Wait:
        return self._wait_for(self._backend.allreduce([tensor]))

    def start_reduce_scatter(self, flat: Tensor, own: Tensor) -> Wait:
        return self._wait_for(self._backend._reduce_scatter_base(own, flat))

    def start_all_gather(self, flat: Tensor, own: Tensor) -> Wait:
        return self._wait_for(self._backend._allgather_base(flat, own))

    def start_reduce_scatters(self, flats: Sequence[Tensor], owns: Sequence[Tensor]) -> Wait:
        return self._wait_for(self._scatter_all(owns, flats))

    def start_all_gathers(self, flats: Sequence[Tensor], owns: Sequence[Tensor]) -> Wait:
        return self._wait_for(self._gather_all(flats, owns))

    def start_all_to_all(
        self, out: Tensor, rows: Tensor, receives: Sequence[int], sends: Sequence[int]
    ) -> Wait:
        return self._wait_for(self._backend.alltoall_base(out, rows, receives, sends))

    def start_send(self, tensor: Tensor, peer: int) -> Wait:
        return self._start_batch(self._backend.send, tensor, peer)

    def start_receive(self, tensor: Tensor, peer: int) -> Wait:
        return self._start_batch(self._backend.recv, tensor, peer)

    def _start_batch(self, post: Callable[..., object], tensor: Tensor, peer: int) -> Wait:
        """Post one transfer as a batch, or torch would make another communicator, and warn."""
        self._backend._start_coalescing()
        post([tensor], peer, 0)
        return self._wait_for(self._backend._end_coalescing())

    def _wait_for(self, work: dist.Work) -> Wait:
        return (
            partial(self._heartbeat.time_stall, work.wait)
            if self._heartbeat.times_stalls
            else work.wait
        )


class Gloo(AllToAll):
    """Messages over Gloo. It works on the host, so a GPU's tensors are copied there and back."""

    def __init__(self, group: dist.ProcessGroup, heartbeat: Heartbeat) -> None:
        self._group, self._heartbeat = group, heartbeat

    def start_all_reduce(self, tensor: Tensor) -> Wait:
        return self._start(partial(dist.all_reduce, async_op=True), tensor)

    def start_reduce_scatter(self, flat: Tensor, own: Tensor) -> Wait:
        return self._start(partial(_reduce_scatter, async_op=True), own, flat)

    def start_all_gather(self, flat: Tensor, own: Tensor) -> Wait:
        return self._start(partial(_all_gather, async_op=True), flat, own)

    def start_all_to_all(
        self, out: Tensor, rows: Tensor, receives: Sequence[int], sends: Sequence[int]
    ) -> Wait:
        width = math.prod(rows.shape[1:])
        into, of = ([count * width for count in counts] or None for counts in (receives, sends))
        post = partial(dist.all_to_all_single, output_split_sizes=into, input_split_sizes=of)
        return self._start(partial(post, async_op=True), out, rows)

    def start_send(self, tensor: Tensor, peer: int) -> Wait:
        return self._start(partial(dist.isend, group_dst=peer), tensor, writes=False)

    def start_receive(self, tensor: Tensor, peer: int) -> Wait:
        return self._start(partial(dist.irecv, group_src=peer), tensor)

    def _start(self, post: Callable[..., Any], *tensors: Tensor, writes: bool = True) -> Wait:
        """Post a message on host copies. If it `writes`, the first tensor gets the result."""
        assert all(map(Tensor.is_contiguous, tensors)), "Gloo would silently use the wrong elements"
        flats = [each.detach().view(-1) for each in tensors]
        buffers = [each.cpu() if each.is_cuda else each for each in flats]
        work = post(*buffers, group=self._group)

        def wait() -> None:
            self._heartbeat.wait_for(work.wait)
            if writes and flats[0].is_cuda:
                flats[0].copy_(buffers[0])

        return wait
