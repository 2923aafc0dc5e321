"""A set of ranks and the messages between them. A group of one needs no process group."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from megatron.config.errors import UserError, explain
from megatron.parallel.pulse import Pulse
from megatron.parallel.shared_memory import SharedMemory

T = TypeVar("T")

#: Returns once a message has arrived. Under NCCL the stream waits, not the host.
Wait = Callable[[], None]

# torch 2.13 deprecates the only names that 2.11 has.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def no_wait() -> None:
    """The `Wait` of a message that did not have to travel."""


@dataclass(frozen=True)
class Group:
    """Ranks are numbered within the group. Every reduction is a sum."""

    rank: int = 0
    size: int = 1
    process_group: dist.ProcessGroup | None = None
    #: A faster way for the collectives, if these are CPU ranks on one host.
    shared_memory: SharedMemory | None = None
    pulse: Pulse = field(default_factory=Pulse, compare=False)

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
        stacked[self.rank] = tensor
        self.start_all_gather(stacked.view(-1))()
        return stacked

    def exchange(self, value: T) -> list[T]:
        """Every rank's Python value."""
        values = [value] * self.size
        if self.process_group is not None:
            with self.pulse.waiting():
                dist.all_gather_object(values, value, group=self.process_group)
        return values

    def gather(self, value: T) -> list[T]:
        """Like `exchange`, but the ranks after the first get nothing."""
        values = [value] * self.size if self.rank == 0 else None
        if self.process_group is not None:
            with self.pulse.waiting():
                dist.gather_object(value, values, group=self.process_group, group_dst=0)
        return values or []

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
        if failure := next(filter(None, self.exchange(failure)), None):
            raise failure

    def start_all_reduce(self, tensor: Tensor) -> Wait:
        if self.shared_memory:
            return self.shared_memory.start_all_reduce(tensor)
        return self._start(partial(dist.all_reduce, async_op=True), tensor)

    def start_reduce_scatter(self, flat: Tensor, own: Tensor | None = None) -> Wait:
        """Puts this rank's share of the sum in `own`, or else in its place in `flat`.

        The rest of `flat` is then undefined. Both may have any shape, but are contiguous.
        """
        if self.size == 1:
            return _copy(flat, own)
        flat = flat.detach().view(-1)
        own = self._own(flat) if own is None else own.detach().view(-1)
        if self.shared_memory:
            return self.shared_memory.start_reduce_scatter(flat, own)
        return self._start(partial(_reduce_scatter, async_op=True), own, flat)

    def start_all_gather(self, flat: Tensor, own: Tensor | None = None) -> Wait:
        """Fills `flat` with each rank's share: its `own`, or else what is in its place in `flat`.

        Both may have any shape, but are contiguous.
        """
        if self.size == 1:
            return _copy(own, flat)
        flat = flat.detach().view(-1)
        own = self._own(flat) if own is None else own.detach().view(-1)
        if self.shared_memory:
            return self.shared_memory.start_all_gather(flat, own)
        return self._start(partial(_all_gather, async_op=True), flat, own)

    def start_send(self, tensor: Tensor, peer: int) -> Wait:
        return self._start(partial(dist.isend, group_dst=peer), tensor, writes=False)

    def start_receive(self, tensor: Tensor, peer: int) -> Wait:
        return self._start(partial(dist.irecv, group_src=peer), tensor)

    def _own(self, flat: Tensor) -> Tensor:
        return flat.view(self.size, -1)[self.rank]

    def _start(
        self, post: Callable[..., dist.Work | None], *tensors: Tensor, writes: bool = True
    ) -> Wait:
        """The first tensor is the one that the message `writes`."""
        if self.process_group is None:
            return no_wait
        assert all(map(Tensor.is_contiguous, tensors)), "Gloo would silently use the wrong elements"
        through_host = tensors[0].is_cuda and dist.get_backend(self.process_group) == "gloo"
        buffers = [each.detach().cpu() if through_host else each.detach() for each in tensors]
        work = post(*buffers, group=self.process_group)
        assert work is not None

        def wait() -> None:
            with self.pulse.stream_waiting() if buffers[0].is_cuda else self.pulse.waiting():
                work.wait()
            if through_host and writes:
                tensors[0].detach().copy_(buffers[0])

        return wait


def _copy(source: Tensor | None, target: Tensor | None) -> Wait:
    """What a gather or a scatter comes to in a group of one."""
    if source is not None and target is not None:
        target.detach().view(-1).copy_(source.detach().view(-1))
    return no_wait
