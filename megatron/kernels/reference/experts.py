"""Choosing experts, moving rows to and from them, and their grouped products.

`places` is int32 [token, choice]: the row that each choice has once rows are sorted by expert.
`ends` is int32 [expert]: the row after each expert's last. An expert may have no rows.
"""

from collections.abc import Iterator

import torch
from torch import Tensor


def top_k(scores: Tensor, count: int) -> Tensor:
    """int64: where each float32 row has its largest values, best first. Ties go by index."""
    return scores.sort(dim=-1, descending=True, stable=True).indices[..., :count].contiguous()


def sort_by_expert(choices: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """The `places` and `ends` of int64 [token, choice]. An expert's rows keep the tokens' order."""
    in_order, order = choices.flatten().sort(stable=True)
    numbers = torch.arange(experts, device=choices.device)
    ends = torch.searchsorted(in_order, numbers, right=True, out_int32=True)
    return order.argsort().int().view_as(choices), ends


def spread_rows(x: Tensor, places: Tensor) -> Tensor:
    """Copies each token of x [token, column] to all its places."""
    rows = x.new_empty(places.numel(), x.shape[1])
    rows[places] = x.unsqueeze(1)
    return rows


def sum_rows(rows: Tensor, places: Tensor, weights: Tensor | None) -> Tensor:
    """For each token, the sum of the rows at its places, times float32 [token, choice]."""
    terms = rows[places].float()
    return (terms if weights is None else terms * weights.unsqueeze(2)).sum(1).to(rows.dtype)


def sum_rows_backward(
    grad: Tensor, rows: Tensor, places: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradients of the rows and of the weights."""
    grad, grad_rows = grad.float().unsqueeze(1), torch.empty_like(rows)
    grad_rows[places] = (grad * weights.unsqueeze(2)).to(rows.dtype)
    return grad_rows, (grad * rows[places].float()).sum(2)


def grouped_project(x: Tensor, weight: Tensor, bias: Tensor | None, ends: Tensor) -> Tensor:
    """x @ weight.T + bias, with each expert's own for its rows. `weight` is [expert, out, in]."""
    out = x.new_empty(len(x), weight.shape[1])
    for expert, rows in _runs(ends):
        product = x[rows].float() @ weight[expert].float().T
        out[rows] = product if bias is None else product + bias[expert]
    return out


def grouped_matmul(grad: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """The gradient of `grouped_project`'s x."""
    return grouped_project(grad, weight.mT, None, ends)


def add_grouped_weight_gradient(total: Tensor, grad: Tensor, x: Tensor, ends: Tensor) -> None:
    """Adds the gradient of `grouped_project`'s weight to `total`, in float32 or float16."""
    for expert, rows in _runs(ends):
        total[expert] += grad[rows].float().T @ x[rows].float()


def add_grouped_column_sums(bias_sum: Tensor, grad: Tensor, ends: Tensor) -> None:
    for expert, rows in _runs(ends):
        bias_sum[expert] += grad[rows].sum(0, dtype=torch.float32)


def _runs(ends: Tensor) -> Iterator[tuple[int, slice]]:
    stops = ends.tolist()
    return enumerate(map(slice, [0, *stops], stops))
