"""CUDA graphs: launches that are recorded once, and then issued again by one call.

A graph has the addresses and the scalar arguments of its capture baked in. So whatever changes from
one replay to the next must be copied into the tensors that the capture read.
"""

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

#: Relative to the norm. Atomic sums in 16 bits stay well within it, and a stale input does not.
_TOLERANCE = 1e-2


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

    def capture(
        self, work: Callable[[], T], after: torch.cuda.CUDAGraph | None = None
    ) -> tuple[torch.cuda.CUDAGraph, T]:
        """The graph of `work`, and its result, whose tensors each replay fills. Nothing runs yet.

        It reuses the memory that `after` has freed, so the two must always replay in this order.
        """
        graph = torch.cuda.CUDAGraph()
        pool = after.pool() if after else torch.cuda.graph_pool_handle()
        with self.on_own_stream(), _no_collection():
            # Other threads go on calling CUDA: they pin the next batch, and poll NCCL.
            graph.capture_begin(pool, "thread_local")
            try:
                result = work()
                graph.capture_end()
            except BaseException:
                self._abandon(graph, pool)
                raise
        return graph, result

    def _abandon(self, graph: torch.cuda.CUDAGraph, pool: tuple[int, int]) -> None:
        """After an invalid capture, torch 2.11 frees no memory and draws no random numbers."""
        device = self._stream.device
        if torch.cuda.is_current_stream_capturing():
            with contextlib.suppress(RuntimeError):  # It would hide the cause.
                graph.capture_end()
        graph.reset()
        with contextlib.suppress(RuntimeError):  # Later versions have done it by now.
            torch._C._cuda_endAllocateToPool(device.index, pool)
        # Only the end of a valid capture releases the generator.
        valid = torch.cuda.CUDAGraph()
        valid.capture_begin(capture_error_mode="thread_local")
        torch.zeros(1, device=device)
        valid.capture_end()


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """To destroy an older graph would spoil a capture."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def differs(replayed: Tensor, eager: Tensor) -> bool:
    """Whether rounding cannot explain the difference. What overflowed must do so in both."""
    replayed, eager = replayed.float(), eager.float()
    finite = eager.isfinite()
    error = torch.where(finite, replayed - eager, 0).norm()
    is_far = error > _TOLERANCE * torch.where(finite, eager, 0).norm()
    return bool(is_far | (replayed.isfinite() != finite).any())
