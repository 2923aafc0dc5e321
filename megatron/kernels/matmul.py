"""The three matrix products of a linear layer, in any precision on any device."""

import torch
import torch.nn.functional as F
from torch import Tensor


def project(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias"""
    if is_emulated(x):
        return F.linear(x.float(), weight.float(), None if bias is None else bias.float()).to(
            x.dtype
        )
    return F.linear(x, weight, bias)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    return (a.float() @ b.float()).to(a.dtype) if is_emulated(a) else a @ b


def add_weight_gradient(total: Tensor, grad: Tensor, x: Tensor) -> None:
    """total += grad.T @ x, summed by the GEMM itself in the precision of `total`."""
    grad, x = grad.flatten(0, -2), x.flatten(0, -2)
    if total.dtype == x.dtype and not is_emulated(x):
        total.addmm_(grad.T, x)
    elif x.is_cuda:
        torch.addmm(total, grad.T, x, out_dtype=torch.float32, out=total)
    elif total.dtype == torch.float32:
        total.addmm_(grad.T.float(), x.float())
    else:
        total += grad.T.float() @ x.float()


def is_emulated(x: Tensor) -> bool:
    """Without 16-bit instructions a CPU is 5 (bf16) to 200 (fp16) times faster in float32."""
    return x.is_cpu and x.dtype != torch.float32
