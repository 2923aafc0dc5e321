"""An embedding's gradient."""

from torch import Tensor


def add_rows(total: Tensor, ids: Tensor, grad: Tensor) -> None:
    total.index_add_(0, ids, grad.to(total.dtype))  # Of a CPU's scatters, this one keeps the order.
