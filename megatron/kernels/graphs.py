"""CUDA graphs: launches that are recorded once, and then issued again by one call.

The host takes microseconds to launch a kernel, which is longer than a small kernel runs. So some
work is captured: it goes through Python once while CUDA records its launches instead of running
them. A replay then issues them all without Python.

A graph has the addresses and the scalar arguments of its capture baked in. So whatever changes from
one replay to the next must be copied into the tensors that the capture read. What must not lie
inside a graph, such as a message, cuts it in two, and runs between the pieces at each replay.
"""

import contextlib
import gc
import warnings
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

#: Relative to the norm. Atomic sums in 16 bits stay well within it, and a stale input does not.
_TOLERANCE = 1e-2


class Graph:
    """The CUDA graphs of one capture, and the calls between them."""

    def __init__(self, pool: torch.cuda._POOL_HANDLE) -> None:
        self.pool = pool
        #: Even an empty one is kept, since the pool lives only as long as its graphs.
        self.pieces: list[torch.cuda.CUDAGraph] = []
        self.steps: list[Callable[[], object]] = []

    def replay(self) -> None:
        for step in self.steps:
            step()


class GraphCapturer:
    """Captures graphs that are dropped together, since they share one cuBLAS workspace."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)

    @contextlib.contextmanager
    def on_own_stream(self) -> Iterator[None]:
        """Run a pass in here before its capture, to load its kernels and make its workspaces."""
        current = torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(current)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            current.wait_stream(self._stream)

    def capture(self, work: Callable[[], T], after: Graph | None = None) -> tuple[Graph, T]:
        """The graph of `work`, and its result, whose tensors each replay fills. Nothing runs yet.

        It reuses the memory that `after` has freed, so the two must always replay in this order.
        """
        self._graph = graph = Graph(after.pool if after else torch.cuda.graph_pool_handle())
        with self.on_own_stream(), _no_collection():
            try:
                self._begin_piece()
                result = work()
                self._end_piece()
            except BaseException:
                self._abandon_piece()
                raise
            finally:
                del self._graph
        return graph, result

    def cut(self, call: Callable[[], object]) -> None:
        """Cut the capture that is under way. Each replay makes `call` here, outside any graph."""
        self._end_piece()
        self._graph.steps.append(call)
        self._begin_piece()

    def _begin_piece(self) -> None:
        self._graph.pieces.append(piece := torch.cuda.CUDAGraph())
        # Other threads go on calling CUDA: they pin the next batch, and poll NCCL.
        piece.capture_begin(self._graph.pool, "thread_local")

    def _end_piece(self) -> None:
        piece = self._graph.pieces[-1]
        # Only a warning tells that nothing was launched, as between two messages.
        with warnings.catch_warnings(record=True, action="always") as heard:
            piece.capture_end()
        if not any("Graph is empty" in str(each.message) for each in heard):
            self._graph.steps.append(piece.replay)

    def _abandon_piece(self) -> None:
        """Clean up a failed capture, or torch 2.11 would free no memory and draw no numbers."""
        device, piece = self._stream.device, self._graph.pieces[-1]
        if torch.cuda.is_current_stream_capturing():
            with contextlib.suppress(RuntimeError):  # It would hide the cause.
                self._end_piece()
        piece.reset()
        with contextlib.suppress(RuntimeError):  # Later versions have done it by now.
            torch._C._cuda_endAllocateToPool(device.index, self._graph.pool)
        # Only the end of a valid capture releases the generator.
        valid = torch.cuda.CUDAGraph()
        valid.capture_begin(capture_error_mode="thread_local")
        torch.zeros(1, device=device)
        valid.capture_end()


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """Pause the garbage collector, since destroying an older graph would spoil a capture."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def borrowed(x: Tensor) -> Tensor:
    """A view of x that does not own its memory, so the capture's pool may use that again."""
    storage = x.untyped_storage()
    unowned = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), x.device, storage.nbytes()
    )
    return x.new_empty(0).set_(unowned, x.storage_offset(), x.shape, x.stride())


def differs(replayed: Tensor, eager: Tensor, tolerance: float = _TOLERANCE) -> bool:
    """Whether rounding cannot explain the difference. What overflowed must do so in both."""
    replayed, eager = replayed.float(), eager.float()
    finite = eager.isfinite()
    error = torch.where(finite, replayed - eager, 0).norm()
    is_far = error > tolerance * torch.where(finite, eager, 0).norm()
    return bool(is_far | (replayed.isfinite() != finite).any())
