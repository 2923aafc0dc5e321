"""Products of stacks of matrices, on any device."""

import torch
from torch import Tensor

from megatron.kernels.gemm import batched_gemm
from megatron.kernels.heap import allocate
from megatron.kernels.matmul import torch_is_faster


def batched_product(
    a: Tensor, b: Tensor, addend: Tensor | None = None, *, alpha: float = 1, beta: float = 1
) -> Tensor:
    """a @ b, or with an addend alpha * a @ b + beta * addend. It is rounded once."""
    if not a.is_cpu or torch_is_faster(a):
        return a @ b if addend is None else torch.baddbmm(addend, a, b, alpha=alpha, beta=beta)
    out = allocate(a, (*a.shape[:2], b.shape[2]), torch.float32)
    addend = None if addend is None else addend.expand_as(out).contiguous()
    return batched_gemm(out, a, b, addend, alpha, beta).to(a.dtype)
