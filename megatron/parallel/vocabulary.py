"""The embedding and the cross-entropy, with the vocabulary split over tensor-parallel ranks."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron import kernels
from megatron.kernels.function import Function
from megatron.kernels.gradients import accumulate
from megatron.parallel.group import Group
from megatron.parallel.placement import Placement
from megatron.parallel.weight import Weight


def embed(ids: Tensor, table: Weight, group: Group) -> Tensor:
    """Look up each id on the rank that holds its row."""
    return _Embed.apply(ids, table, group)


def cross_entropy(
    logits: Tensor,
    targets: Tensor,
    vocabulary: Placement,
    group: Group,
    z_loss: float = 0,
    soft_cap: float | None = None,
) -> Tensor:
    """Each token's loss, from this rank's columns of the logits. Backward overwrites the logits.

    It includes `z_loss` times the squared log-sum-exp of all ranks' columns. With `soft_cap`, the
    kernels read each logit x as soft_cap * tanh(x / soft_cap), so no capped copy is stored.
    """
    rows = logits.flatten(0, -2), targets.flatten()
    return _CrossEntropy.apply(*rows, vocabulary, group, z_loss, soft_cap).view(targets.shape)


class _Embed(Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, table: Weight, group: Group) -> Tensor:
        ctx.table, ctx.rows, ctx.foreign = table, ids, None
        if group.size == 1:
            return F.embedding(ids, table)
        local = ids - table.placement.box.offset[0]
        # Other ranks' ids are spread over all rows: on a GPU, one program sums a row's gradients.
        ctx.rows = local % len(table)
        ctx.foreign = (ctx.rows != local).unsqueeze(-1)
        return group.all_reduce(F.embedding(ctx.rows, table).masked_fill_(ctx.foreign, 0))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        if ctx.foreign is not None:
            grad = grad.masked_fill(ctx.foreign, 0)
        add, ids, grad = kernels.backend(grad).add_rows, ctx.rows.flatten(), grad.flatten(0, -2)
        return *accumulate([ctx.table], lambda total: add(total, ids, grad)), None


class _CrossEntropy(Function):
    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        targets: Tensor,
        vocabulary: Placement,
        group: Group,
        z_loss: float,
        soft_cap: float | None,
    ) -> Tensor:
        columns = vocabulary.real.shape[0]  # padding stays out of the softmax
        lse = kernels.backend(logits).log_sum_exp(logits, columns, soft_cap=soft_cap)
        if group.size == 1:
            chosen = logits.gather(1, targets[:, None])[:, 0]
        else:
            targets = targets - vocabulary.box.offset[0]
            inside = targets.clamp(0, logits.shape[1] - 1)
            chosen = (
                logits.gather(1, inside[:, None])[:, 0].float().masked_fill_(inside != targets, 0)
            )
            lse_of_ranks, chosen_of_ranks = group.stack(torch.stack([lse, chosen])).unbind(1)
            lse, chosen = lse_of_ranks.logsumexp(0), chosen_of_ranks.sum(0)
        if soft_cap:
            chosen = chosen.float().div_(soft_cap).tanh_().mul_(soft_cap)
        ctx.save_for_backward(logits, lse, targets)
        ctx.columns, ctx.z_loss, ctx.soft_cap = columns, z_loss, soft_cap
        return (lse - chosen).addcmul_(lse, lse, value=z_loss) if z_loss else lse - chosen

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        logits, lse, targets = ctx.saved_tensors
        kernels.backend(logits).cross_entropy_backward(
            logits, ctx.columns, lse, targets, grad.contiguous(), ctx.z_loss, soft_cap=ctx.soft_cap
        )
        return logits, None, None, None, None, None
