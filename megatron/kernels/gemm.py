"""Matrix products on a CPU in C++, summed in float32 whatever the operands' dtypes.

torch's float32 products on x86 are MKL's, which is slow on CPUs that are not Intel's. `gemm` is
the classic blocked product instead (csrc/kernels/gemm.h): it packs a piece of one operand to fit a
cache, and passes the other over it. It widens 16-bit operands as it packs them, and can add to its
output, so a weight's gradient needs no copy. For a few rows, as in decoding, packing would take
longer than the product, so `project_few_rows` reads the weight where it lies.

This file only describes the operands to C++. `matmul` and `batched` decide when to use them.
"""

import math

import torch
from torch import Tensor

from megatron.kernels.native import FLOAT32, FLOATS, Memory, describe, expect, launch


def gemm(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    addend: Tensor | None = None,
    *,
    transposes_a: bool = False,
    transposes_b: bool = False,
) -> Tensor:
    """Set the float32 `out` to a @ b + addend. The addend is one float32 row, or `out` itself.

    All of a tensor's axes but the last count as its rows. Views would cost a percent of a step.
    """
    a, b = _with_runs(a), _with_runs(b)
    (rows, depth), left = _matrix(a, transposes_a)
    right_shape, right = _matrix(b, transposes_b)
    out_shape, result = _matrix(out, False)
    columns = right_shape[1]
    for found, expected in (right_shape, (depth, columns)), (out_shape, (rows, columns)):
        if found != expected:
            raise ValueError(f"expected shape {expected}, got {found}")
    if out.dtype != torch.float32 or not out.is_contiguous():
        expect(out.shape, out, dtypes=FLOAT32)
    added = result
    if addend is not out:
        expect((columns,), addend, dtypes=FLOAT32)
        added = describe(addend, (0, 1))
    if 0 in (rows, columns, depth):
        return out.zero_() if addend is None else out.copy_(addend)
    if result and left and right:
        launch("gemm", result, left, right, added, rows, columns, depth)
    return out


def batched_gemm(
    out: Tensor, a: Tensor, b: Tensor, addend: Tensor | None, alpha: float, beta: float
) -> Tensor:
    """Set the float32 stack `out` to a @ b, or with an addend to alpha * a @ b + beta * addend."""
    (count, rows, depth), columns = a.shape, b.shape[-1]
    a, b = (x if x.mT.is_contiguous() else x.contiguous() for x in (a, b))
    expect((count, rows, depth), a, strided=True)
    expect((count, depth, columns), b, strided=True)
    expect((count, rows, columns), out, dtypes=FLOAT32)
    expect((count, rows, columns), addend)
    if 0 in (count, rows, columns, depth):
        return out.zero_() if addend is None else out.copy_(addend).mul_(beta)
    left, right = (describe(x, _first_strides(x)) for x in (a, b))
    if left and right:
        launch("batched_gemm", out, left, right, addend, alpha, beta, count, rows, columns, depth)
    return out


def project_few_rows(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """x @ weight.T + bias, at the speed at which the weight can be read."""
    (columns, depth), (*leading, _) = weight.shape, x.shape
    is_wide = x.dtype == torch.float32
    wide = (x if is_wide else x.float()).contiguous()
    expect((*leading, depth), wide)
    expect((columns, depth), weight)
    expect((columns,), bias)
    out = wide.new_empty(*leading, columns)
    launch("project_few_rows", out, wide, weight, bias, math.prod(leading), columns, depth)
    return out if is_wide else out.to(x.dtype)


def _with_runs(x: Tensor) -> Tensor:
    """x, or a copy if neither its rows nor its columns are contiguous, as C++ needs."""
    return x if x.is_contiguous() or (x.dim() == 2 and 1 in x.stride()) else x.contiguous()


def _first_strides(stack: Tensor) -> tuple[int, int]:
    """Of a dense stack's first matrix. torch's own mean nothing along an axis of one element."""
    _, rows, columns = stack.shape
    return (columns, 1) if stack.is_contiguous() else (1, rows)


def _matrix(x: Tensor, transposed: bool) -> tuple[tuple[int, int], Memory | None]:
    *leading, columns = x.shape
    if x.dtype not in FLOATS:
        expect(x.shape, x, strided=True)
    shape = (math.prod(leading), columns)
    strides = (columns, 1) if x.is_contiguous() else x.stride()
    if transposed:
        return shape[::-1], describe(x, strides[::-1])
    return shape, describe(x, strides)
