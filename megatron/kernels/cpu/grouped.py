"""The experts' products, each in one call for all experts. C++ checks what `ends` holds."""

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron.kernels.heap import allocate
from megatron.kernels.matmul import torch_is_faster_for_groups
from megatron.kernels.native import INT32, describe, expect, launch

# These two count an expert's mean rows, so that the path depends on shapes alone.
_MOST_ROWS_UNPACKED = 6
#: With fewer, starting a product on all threads for each expert costs more than torch gains.
_LEAST_ROWS_FOR_TORCH = 64


def grouped_project(x: Tensor, weight: Tensor, bias: Tensor | None, ends: Tensor) -> Tensor:
    experts, outputs, inputs = _checked_shape(weight, ends)
    expect((len(x), inputs), x)
    expect((experts, outputs), bias, dtypes=(x.dtype,))
    if len(x) > _MOST_ROWS_UNPACKED * experts:
        return _multiply(x, weight.mT, bias, ends)
    out = x.new_empty((len(x), outputs), dtype=torch.float32)
    sizes = experts, len(x), outputs, inputs
    launch("grouped_project_few_rows", out, x.float(), weight, bias, ends, *sizes)
    return out.to(x.dtype)


def grouped_matmul(grad: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    _, outputs, _ = _checked_shape(weight, ends)
    expect((len(grad), outputs), grad)
    return _multiply(grad, weight, None, ends)


def add_grouped_weight_gradient(total: Tensor, grad: Tensor, x: Tensor, ends: Tensor) -> None:
    experts, outputs, inputs = _checked_shape(total, ends)
    expect((len(x), outputs), grad)
    expect((len(x), inputs), x)
    launch("add_grouped_weight_gradient", total, grad, x, ends, experts, len(x), outputs, inputs)


def add_grouped_column_sums(bias_sum: Tensor, grad: Tensor, ends: Tensor) -> None:
    experts, columns = _checked_shape(bias_sum, ends)
    expect((len(grad), columns), grad)
    launch("add_grouped_column_sums", bias_sum, grad, ends, experts, len(grad), columns)


def _checked_shape(stacked: Tensor, ends: Tensor) -> torch.Size:
    expect(stacked.shape, stacked)
    expect(stacked.shape[:1], ends, dtypes=INT32)
    if not stacked.numel():
        raise ValueError(f"expected experts with weights, got shape {tuple(stacked.shape)}")
    return stacked.shape


def _multiply(x: Tensor, right: Tensor, bias: Tensor | None, ends: Tensor) -> Tensor:
    """x @ right + bias, for `right` [expert, depth, column]."""
    experts, depth, columns = right.shape
    if bias is None and _suits_torch(x, right):
        launch("check_ends", ends, experts, len(x))
        return F.grouped_mm(x, right, offs=ends)
    out, first = allocate(x, (len(x), columns)), describe(right, right.stride()[1:])
    launch("grouped_multiply", out, x, first, bias, ends, experts, len(x), columns, depth)
    return out


def _suits_torch(x: Tensor, right: Tensor) -> bool:
    experts, *sizes = right.shape
    is_aligned = all(size * x.itemsize % 16 == 0 for size in sizes)
    is_large = len(x) >= _LEAST_ROWS_FOR_TORCH * experts
    return bool(describe(x)) and torch_is_faster_for_groups(x) and is_aligned and is_large
