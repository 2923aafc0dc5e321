"""Cross-entropy over one rank's columns of the logits."""

import torch
from torch import Tensor

from megatron.kernels.native import FLOAT32, expect, launch


def log_sum_exp(logits: Tensor, columns: int, soft_cap: float | None = None) -> Tensor:
    rows, width, columns = _logit_sizes(logits, columns)
    out = logits.new_empty(rows, dtype=torch.float32)
    launch("log_sum_exp", out, logits, rows, width, columns, soft_cap or 0)
    return out


def cross_entropy_backward(
    logits: Tensor,
    columns: int,
    lse: Tensor,
    targets: Tensor,
    grad: Tensor,
    z_loss: float = 0,
    soft_cap: float | None = None,
) -> None:
    sizes = rows, _, _ = _logit_sizes(logits, columns)
    # The gradient of a sum is one value, expanded.
    targets, grad = targets.long().contiguous(), grad.float().contiguous()
    expect((rows,), lse, grad, dtypes=FLOAT32)
    expect((rows,), targets, dtypes=(torch.int64,))
    launch("cross_entropy_backward", logits, lse, targets, grad, *sizes, z_loss, soft_cap or 0)


def _logit_sizes(logits: Tensor, columns: int) -> tuple[int, int, int]:
    rows, width = logits.shape
    expect(logits.shape, logits)
    if columns < 0:
        raise ValueError(f"cannot use {columns} columns")
    return rows, width, min(columns, width)
