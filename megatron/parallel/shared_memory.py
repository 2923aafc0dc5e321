"""Collectives between the CPU ranks of one host, through shared memory.

Gloo sends them over TCP, on threads that must win a core from the ones that compute. Here a rank
copies its part into a slot, writes a byte to each peer's pipe, and later reads the peers' slots.
"""

import contextlib
import mmap
import os
import select
import tempfile
import weakref
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from megatron.parallel.heartbeat import Heartbeat
from megatron.parallel.transport import Collectives

_SLOT_BYTES = 1 << 21
#: Every rank reads every slot, which pays only in small groups.
_MOST_RANKS = 8
_HOME = Path("/dev/shm")

Exchange = Callable[[Any], list[Any]]
Finish = Callable[[], None]


class SharedMemory(Collectives):
    """Collectives in rounds of one slot a rank. A message's last round is left to its `wait`.

    Rounds alternate between two sets of slots. A rank starts a round only when it has heard from
    all in the one before, so by then all have read the set that it overwrites.
    """

    def __init__(
        self, folder: Path, rank: int, size: int, timeout: timedelta, heartbeat: Heartbeat
    ) -> None:
        self._rank, self._size, self._timeout, self._heartbeat = rank, size, timeout, heartbeat
        with (folder / "slots").open("r+b") as file:
            memory = mmap.mmap(file.fileno(), 0)
        self._sets = list(torch.frombuffer(memory, dtype=torch.uint8).view(2, size, _SLOT_BYTES))
        self._inbox = self._open(folder / str(rank), os.O_RDWR)  # read-only would wait for a writer
        self._outboxes: list[int] = []
        self._listener = select.poll()
        self._listener.register(self._inbox, select.POLLIN)
        self._unfinished: Callable[[], object] | None = None

    @classmethod
    def connect(
        cls, rank: int, size: int, exchange: Exchange, timeout: timedelta, heartbeat: Heartbeat
    ) -> Self | None:
        """Connect all ranks of a group, or give None unless they all reach the same memory."""
        if size > _MOST_RANKS:
            return None
        with contextlib.ExitStack() as stack:
            folder, connected = None, None
            with contextlib.suppress(OSError):  # no /dev/shm, or a container's tiny one
                folder = _create(stack, size) if rank == 0 else None
            if folder := exchange(folder)[0]:
                with contextlib.suppress(OSError):  # another host
                    connected = cls(folder, rank, size, timeout, heartbeat)
            if not all(exchange(connected is not None)):
                return None
            assert connected and folder
            connected._open_outboxes(folder)
            exchange(None)
            return connected

    def start_all_reduce(self, tensor: Tensor) -> Finish:
        def add_up(part: Tensor, slots: Tensor) -> None:
            # The same order on every rank, so that all get the same bits.
            torch.add(slots[0], slots[1], out=part)
            for slot in slots[2:]:
                part += slot

        flat = tensor.detach().view(-1)
        return self._start(flat, flat, add_up)

    def start_reduce_scatter(self, flat: Tensor, own: Tensor) -> Finish:
        def add_up(part: Tensor, slots: Tensor) -> None:
            terms, (first, *others) = slots[:, self._rank], self._peers()
            torch.add(terms[self._rank], terms[first], out=part)
            for peer in others:
                part += terms[peer]

        return self._start(flat.detach().view(self._size, -1), own.detach().view(-1), add_up)

    def start_all_gather(self, flat: Tensor, own: Tensor) -> Finish:
        return self._start(own.detach().view(-1), flat.detach().view(self._size, -1), Tensor.copy_)

    def _start(
        self, source: Tensor, target: Tensor, take: Callable[[Tensor, Tensor], object]
    ) -> Finish:
        """For each run of columns: put the source's in our slot, and `take(target's, slots)`."""
        columns = _SLOT_BYTES // source.element_size() // source.shape[:-1].numel()
        for offered, part in zip(source.split(columns, -1), target.split(columns, -1), strict=True):
            self._finish()
            self._sets.reverse()
            slots = (
                self._sets[0][:, : offered.nbytes].view(source.dtype).unflatten(1, offered.shape)
            )
            slots[self._rank] = offered
            for outbox in self._outboxes:
                with contextlib.suppress(BrokenPipeError):  # `_finish` will say so
                    os.write(outbox, b".")
            last = self._unfinished = partial(take, part, slots)
        return lambda: self._finish() if self._unfinished is last else None

    def _finish(self) -> None:
        if self._unfinished is None:
            return
        missing, milliseconds = self._size - 1, min(1000 * self._timeout.total_seconds(), 2**31 - 1)
        while missing:
            ready = dict(self._heartbeat.wait_for(partial(self._listener.poll, milliseconds)))
            if self._inbox not in ready:
                fate = "ended" if ready else f"not answered for {self._timeout}"
                raise RuntimeError(f"another rank on this host has {fate}")
            missing -= len(os.read(self._inbox, missing))
        self._unfinished()
        self._unfinished = None

    def _open_outboxes(self, folder: Path) -> None:
        self._outboxes = [self._open(folder / str(peer), os.O_WRONLY) for peer in self._peers()]
        for outbox in self._outboxes:
            self._listener.register(outbox, select.POLLERR)  # its only reader has gone

    def _open(self, pipe: Path, mode: int) -> int:
        descriptor = os.open(pipe, mode)
        weakref.finalize(self, os.close, descriptor)
        return descriptor

    def _peers(self) -> list[int]:
        return [rank for rank in range(self._size) if rank != self._rank]


def _create(stack: contextlib.ExitStack, size: int) -> Path:
    """A folder of slots and pipes. It goes once all have opened them, so a kill leaves nothing."""
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="megatron-", dir=_HOME)))
    (folder / "slots").write_bytes(bytes(2 * size * _SLOT_BYTES))
    for rank in range(size):
        os.mkfifo(folder / str(rank))
    return folder
