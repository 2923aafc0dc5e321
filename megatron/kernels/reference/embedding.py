"""An embedding's gradient."""

import torch
from torch import Tensor


def add_rows(total: Tensor, ids: Tensor, grad: Tensor) -> None:
    """total[ids[i]] += grad[i]. The sums have a fixed order, so replicas stay equal."""
    slots = torch.searchsorted(ids.sort().values, ids)
    sums = torch.zeros_like(grad, dtype=torch.float32)
    sums.index_put_((slots,), grad.float(), accumulate=True)
    total[ids] = (total[ids] + sums[slots]).to(total.dtype)
