"""Stand-ins for a group's collectives while CUDA graphs are warmed up and captured.

A rank captures alone, so it must not wait for another, and NCCL is never captured. `Echo` fakes the
peers in the warm-up. `BetweenGraphs` splits the capture, so that replays send between graphs.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map

from megatron.kernels.graphs import GraphCapturer, borrowed
from megatron.parallel.group import Group, Wait, no_wait
from megatron.parallel.transport import AllToAll, Collectives


class Echo(AllToAll):
    """Collectives that send nothing: as if all ranks had this one's tensor, and sums were means."""

    def __init__(self, group: Group) -> None:
        self._size = group.size

    def start_all_reduce(self, tensor: Tensor) -> Wait:
        return no_wait

    def start_reduce_scatter(self, flat: Tensor, own: Tensor) -> Wait:
        own.detach().view(-1).copy_(flat.detach().view(self._size, -1).mean(0))
        return no_wait

    def start_all_gather(self, flat: Tensor, own: Tensor) -> Wait:
        flat.detach().view(self._size, -1).copy_(own.detach().view(-1).clone())
        return no_wait

    def start_all_to_all(
        self, out: Tensor, rows: Tensor, receives: Sequence[int], sends: Sequence[int]
    ) -> Wait:
        out.detach().copy_(rows.detach())
        return no_wait


class BetweenGraphs(Collectives):
    """Collectives that cut a capture where they start and are awaited. Each replay runs them."""

    def __init__(self, group: Group, capturer: GraphCapturer) -> None:
        self._group, self._capturer = group, capturer

    def start_all_reduce(self, tensor: Tensor) -> Wait:
        return self._cut_at(self._group.start_all_reduce, [tensor])

    def start_reduce_scatter(self, flat: Tensor, own: Tensor) -> Wait:
        return self._cut_at(self._group.start_reduce_scatter, [flat, own])

    def start_all_gather(self, flat: Tensor, own: Tensor) -> Wait:
        return self._cut_at(self._group.start_all_gather, [flat, own])

    def start_reduce_scatters(self, flats: Sequence[Tensor], owns: Sequence[Tensor]) -> Wait:
        return self._cut_at(self._group.start_reduce_scatters, [flats, owns])

    def start_all_gathers(self, flats: Sequence[Tensor], owns: Sequence[Tensor]) -> Wait:
        return self._cut_at(self._group.start_all_gathers, [flats, owns])

    def _cut_at(self, start: Callable[..., Wait], tensors: list[Any]) -> Wait:
        places, under_way = tree_map(borrowed, tensors), list[Wait]()
        self._capturer.cut(lambda: under_way.append(start(*places)))

        def wait() -> None:
            self._capturer.cut(lambda: under_way.pop()())
            tensors.clear()  # Only from here on may the capture use their memory again.

        return wait
