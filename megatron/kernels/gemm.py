"""Matrix products in C++, summed in float32 whatever the operands' dtypes."""

import torch
from torch import Tensor

from megatron.kernels.native import expect, launch


def gemm(out: Tensor, a: Tensor, b: Tensor, addend: Tensor | None = None) -> Tensor:
    """Set the float32 `out` to a @ b + addend. The addend is one float32 row, or `out` itself."""
    rows, depth = a.shape
    _, columns = b.shape
    expect((rows, depth), a, strided=True)
    expect((depth, columns), b, strided=True)
    expect((rows, columns), out, dtypes=(torch.float32,))
    if addend is not None and addend is not out:
        expect((columns,), addend, dtypes=(torch.float32,))
        addend = addend.expand(rows, columns)
    if 0 in (rows, columns, depth):
        return out.zero_() if addend is None else out.copy_(addend)
    launch("gemm", out, _with_runs(a), _with_runs(b), addend, rows, columns, depth)
    return out


def project_few_rows(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """x @ weight.T + bias, at the speed at which the weight can be read."""
    columns, depth = weight.shape
    wide = x.float().contiguous()
    expect((*x.shape[:-1], depth), wide)
    expect(weight.shape, weight)
    expect((columns,), bias)
    out = wide.new_empty((*x.shape[:-1], columns))
    launch("project_few_rows", out, wide, weight, bias, x.shape[:-1].numel(), columns, depth)
    return out.to(x.dtype)


def _with_runs(matrix: Tensor) -> Tensor:
    """The kernel reads along contiguous rows or contiguous columns."""
    return matrix if 1 in matrix.stride() else matrix.clone(memory_format=torch.contiguous_format)
