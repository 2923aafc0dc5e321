"""Cross-entropy over one rank's columns of the logits."""

import torch
from torch import Tensor

from megatron.kernels.reference.elementwise import capped


def log_sum_exp(logits: Tensor, columns: int, soft_cap: float | None = None) -> Tensor:
    """Each row's log-sum-exp over its first `columns`, in float32; -inf if there are none."""
    return capped(logits[:, :columns].float(), soft_cap).logsumexp(-1)


def cross_entropy_backward(
    logits: Tensor,
    columns: int,
    lse: Tensor,
    targets: Tensor,
    grad: Tensor,
    z_loss: float = 0,
    soft_cap: float | None = None,
) -> None:
    """Overwrite logits with their gradient, if a row's loss is lse - logit[target] + z_loss * lse².

    A target outside [0, columns) is another rank's. Columns from `columns` on become zero.
    As in `log_sum_exp`, the logits are given before their soft cap.
    """
    column = torch.arange(logits.shape[1], device=logits.device)
    lse = lse.unsqueeze(1)
    is_target = column == targets.unsqueeze(1)
    error = (capped(logits, soft_cap) - lse).exp() * (1 + 2 * z_loss * lse) - is_target.float()
    if soft_cap:
        error /= (logits.float() / soft_cap).cosh().square()
    logits.copy_(torch.where(column < columns, error * grad.unsqueeze(1), 0))
