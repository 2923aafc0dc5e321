"""The three matrix products of a linear layer, in any precision on any device."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron.kernels import native
from megatron.kernels.gemm import gemm, project_few_rows
from megatron.kernels.heap import allocate

# With fewer rows, packing the weight takes longer than the product.
_LEAST_ROWS = 8
_MOST_ROWS_UNPACKED = 16


def project(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias"""
    is_small = x.shape[:-1].numel() <= _MOST_ROWS_UNPACKED and weight.is_contiguous()
    if x.is_cpu and is_small and not _needs_autograd(x, weight, bias):
        return project_few_rows(x, weight, bias)
    if _suits_gemm(x, weight, bias):
        return _product(x, weight.T, bias)
    if is_emulated(x):
        wide_bias = None if bias is None else bias.float()
        return F.linear(x.float(), weight.float(), wide_bias).to(x.dtype)
    return F.linear(x, weight, bias)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    if _suits_gemm(a, b, None):
        return _product(a, b, None)
    return (a.float() @ b.float()).to(a.dtype) if is_emulated(a) else a @ b


def add_weight_gradient(total: Tensor, grad: Tensor, x: Tensor) -> None:
    """total += grad.T @ x, summed by the GEMM itself in the precision of `total`."""
    grad, x = grad.flatten(0, -2), x.flatten(0, -2)
    if x.is_cpu and total.dtype == torch.float32 and total.is_contiguous() and _gemm_is_faster():
        gemm(total, grad.T, x, total)
    elif total.dtype == x.dtype and not is_emulated(x):
        total.addmm_(grad.T, x)
    elif x.is_cuda:
        torch.addmm(total, grad.T, x, out_dtype=torch.float32, out=total)
    elif total.dtype == torch.float32:
        total.addmm_(grad.T.float(), x.float())
    else:
        total += grad.T.float() @ x.float()


def is_emulated(x: Tensor) -> bool:
    """Without 16-bit instructions a CPU is 5 (bf16) to 200 (fp16) times faster in float32."""
    return x.is_cpu and x.dtype != torch.float32 and not _has_instructions(x.dtype)


def _has_instructions(dtype: torch.dtype) -> bool:
    """Whether torch multiplies this 16-bit dtype faster than float32 on this CPU."""
    through_onednn = dtype == torch.bfloat16 and torch.backends.mkldnn.is_available()
    return through_onednn and native.extension().cpu_has_bfloat16


@functools.cache
def _gemm_is_faster() -> bool:
    """On x86, torch's float32 products are MKL's, whose best kernels run only on Intel's CPUs."""
    return "avx2" in native.instruction_sets() and not native.extension().cpu_is_intel


def _suits_gemm(a: Tensor, b: Tensor, bias: Tensor | None) -> bool:
    if not (a.is_cpu and b.dim() == 2 and _gemm_is_faster()) or _has_instructions(a.dtype):
        return False
    return a.shape[:-1].numel() >= _LEAST_ROWS and not _needs_autograd(a, b, bias)


def _needs_autograd(*operands: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in operands)


def _product(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    out = allocate(a, (*a.shape[:-1], b.shape[1]), torch.float32)
    gemm(out.flatten(0, -2), a.flatten(0, -2), b, None if bias is None else bias.float())
    return out.to(a.dtype)
