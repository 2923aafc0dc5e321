"""How the context-parallel ranks share the positions of a sample.

A sample is cut into 2C chunks, and rank r of C holds chunks r and 2C - 1 - r end to end. One is as
early as the other is late, so under a causal mask all ranks have the same work. Every tensor here
is [sample, position, ...].
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megatron.kernels.function import Function
from megatron.parallel.group import Group


def own_positions(whole: Tensor, group: Group) -> Tensor:
    """This rank's two chunks."""
    return torch.cat(chunks_by_rank(whole, group.size)[2 * group.rank : 2 * group.rank + 2], 1)


def all_positions(own: Tensor, group: Group) -> Tensor:
    """The whole samples, for a result that all ranks then compute alike."""
    return own if group.size == 1 else _Gather.apply(own, group)


def chunks_by_rank(whole: Tensor, ranks: int) -> list[Tensor]:
    """Views of the first rank's two chunks, then of the second's, and so on."""
    chunks = whole.unflatten(1, (2 * ranks, -1)).unbind(1)
    return [chunks[number] for rank in range(ranks) for number in (rank, -1 - rank)]


def joined(by_rank: Sequence[Tensor]) -> Tensor:
    """The inverse of `chunks_by_rank`."""
    return torch.cat([*by_rank[::2], *by_rank[::-2]], 1)


class _Gather(Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return joined([chunk for each in group.stack(own) for chunk in each.chunk(2, 1)])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        # All ranks have the same gradient, so its sum needs no message.
        return ctx.group.size * own_positions(grad, ctx.group), None
