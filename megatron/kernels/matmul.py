"""The three matrix products of a linear layer, in any precision on any device."""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron.kernels import native
from megatron.kernels.gemm import gemm, project_few_rows
from megatron.kernels.heap import allocate

# With fewer rows, packing the weight takes longer than the product.
_LEAST_ROWS = 8
_MOST_ROWS_UNPACKED = 16
_MOST_CACHED_ROWS, _MOST_CACHED_FLOATS = 64, 1 << 17


def project(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    """x @ weight.T + bias. With an `out`, x is a matrix."""
    if x.is_cpu:
        return _into(out, _project_on_cpu(x, weight, bias))
    if out is None:
        return F.linear(x, weight, bias)
    if bias is None:
        return torch.mm(x, weight.t(), out=out)
    return torch.addmm(bias, x, weight.t(), out=out)


def matmul(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    """a @ b, by the library that is fastest for this device and dtype."""
    if not a.is_cpu:
        return a @ b if out is None else torch.matmul(a, b, out=out)
    if _suits_gemm(a, b, None):
        product = gemm(allocate(a, (*a.shape[:-1], b.shape[1]), torch.float32), a, b)
        return _into(out, _as(product, a.dtype))
    return _into(out, (a.float() @ b.float()).to(a.dtype) if is_emulated(a) else a @ b)


def add_weight_gradient(total: Tensor, grad: Tensor, x: Tensor) -> None:
    """total += grad.T @ x, summed by the GEMM itself in the precision of `total`."""
    if x.is_cpu and total.dtype == torch.float32 and total.is_contiguous() and _gemm_is_faster():
        gemm(total, grad, x, total, transposes_a=True)
        return
    grad, x = grad.flatten(0, -2).t(), x.flatten(0, -2)
    if total.dtype == x.dtype and not is_emulated(x):
        total.addmm_(grad, x)
    elif x.is_cuda:
        torch.addmm(total, grad, x, out_dtype=torch.float32, out=total)
    elif total.dtype == torch.float32:
        total.addmm_(grad.float(), x.float())
    else:
        total += grad.float() @ x.float()


def is_emulated(x: Tensor) -> bool:
    """Whether x is in 16 bits on a CPU without instructions for them.

    Such a CPU is 5 (bf16) to 200 (fp16) times faster in float32.
    """
    return x.is_cpu and x.dtype != torch.float32 and not _has_instructions(x.dtype)


def torch_is_faster(x: Tensor) -> bool:
    """Whether torch multiplies large CPU matrices of x's dtype, as they are, faster than we do."""
    return not _gemm_is_faster() if x.dtype == torch.float32 else _has_instructions(x.dtype)


def torch_is_faster_for_groups(x: Tensor) -> bool:
    """`torch_is_faster`, for experts. oneDNN would compile for each number of rows in a group."""
    return torch_is_faster(x) and not _gemm_is_faster()


def _has_instructions(dtype: torch.dtype) -> bool:
    """Whether torch multiplies this 16-bit dtype faster than float32 on this CPU."""
    through_onednn = dtype == torch.bfloat16 and torch.backends.mkldnn.is_available()
    return through_onednn and native.extension().cpu_has_bfloat16


@functools.cache
def _gemm_is_faster() -> bool:
    """Whether our product beats torch's. On x86 that is MKL's, which is best only on Intel's."""
    return "avx2" in native.instruction_sets() and not native.extension().cpu_is_intel


def _project_on_cpu(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    *leading, _ = x.shape
    is_small = math.prod(leading) <= _MOST_ROWS_UNPACKED or _is_cached_decoding_step(x)
    if is_small and weight.is_contiguous() and not _needs_autograd(x, weight, bias):
        return project_few_rows(x, weight, bias)
    wide_bias = None if bias is None else _as(bias, torch.float32)
    if _suits_gemm(x, weight, bias):
        out = allocate(x, (*leading, weight.shape[0]), torch.float32)
        return _as(gemm(out, x, weight, wide_bias, transposes_b=True), x.dtype)
    if is_emulated(x):
        return F.linear(x.float(), weight.float(), wide_bias).to(x.dtype)
    return F.linear(x, weight, bias)


def _is_cached_decoding_step(x: Tensor) -> bool:
    """Whether x has a token a sample and stays in the L2 cache, where `gemm` is still slower."""
    is_step = x.dim() == 3 and x.shape[1] == 1 and x.shape[0] <= _MOST_CACHED_ROWS
    fits = is_step and x.dtype == torch.float32 and x.numel() <= _MOST_CACHED_FLOATS
    return fits and _gemm_is_faster()


def _suits_gemm(a: Tensor, b: Tensor, bias: Tensor | None) -> bool:
    if not _gemm_is_faster() or b.dim() != 2 or _has_instructions(a.dtype):
        return False
    return math.prod(a.shape[:-1]) >= _LEAST_ROWS and not _needs_autograd(a, b, bias)


def _needs_autograd(*operands: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in operands)


def _as(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.to(dtype)`, which even as a no-op takes tens of microseconds once its code is cold."""
    return x if x.dtype == dtype else x.to(dtype)


def _into(out: Tensor | None, result: Tensor) -> Tensor:
    return result if out is None else out.copy_(result)
