"""The gradient norm and the AdamW update, over flat ranges."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron.kernels.gpu.launch import launcher
from megatron.kernels.gpu.tiles import ceil_div
from megatron.kernels.specs import AdamStep

_SQUARES_BLOCK = 4096
_SQUARES_PROGRAMS = 1024
_ADAM_BLOCK = 1024


def sum_of_squares(*flats: Tensor) -> Tensor:
    partials = flats[0].new_zeros((len(flats), _SQUARES_PROGRAMS), dtype=torch.float64)
    for x, sums in zip(flats, partials.unbind(), strict=True):
        programs = min(_SQUARES_PROGRAMS, ceil_div(x.numel(), _SQUARES_BLOCK))
        launcher(_sum_of_squares, programs, warps=8)(x, sums, x.numel(), _SQUARES_BLOCK)
    return partials.sum()


def adamw(
    master: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    rounded: Tensor | None,
    step: AdamStep,
) -> None:
    launcher(_adamw, ceil_div(master.numel(), _ADAM_BLOCK), warps=8)(
        master,
        grad,
        exp_avg,
        exp_avg_sq,
        rounded,
        master.numel(),
        float(step.grad_factor),
        1.0 - step.beta1,
        float(step.beta2),
        1.0 - step.beta2,
        1 / math.sqrt(1 - step.beta2**step.number),
        float(step.eps),
        1.0 - step.lr * step.weight_decay,
        step.lr / (1 - step.beta1**step.number),
        BLOCK=_ADAM_BLOCK,
        # Aligned and unaligned ranges compile apart, and must not round differently.
        enable_fp_fusion=False,
    )


@triton.jit
def _sum_of_squares(x: tl.tensor, sums: tl.tensor, size: tl.int64, BLOCK: tl.constexpr) -> None:
    total = tl.zeros((BLOCK,), tl.float64)
    for block in range(tl.program_id(0), tl.cdiv(size, BLOCK), tl.num_programs(0)):
        index = tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
        value = tl.load(x + index, index < size, 0.0).to(tl.float32)
        total += (value * value).to(tl.float64)
    tl.store(sums + tl.program_id(0), tl.sum(total))


@triton.jit
def _adamw(
    master: tl.tensor,
    grad: tl.tensor,
    exp_avg: tl.tensor,
    exp_avg_sq: tl.tensor,
    rounded: tl.tensor,
    size: tl.int64,
    grad_factor: float,
    rate1: float,
    beta2: float,
    rate2: float,
    correction2: float,
    eps: float,
    decay: float,
    step_size: float,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = index < size
    g = tl.load(grad + index, inside).to(tl.float32) * grad_factor
    m = tl.load(exp_avg + index, inside)
    v = tl.load(exp_avg_sq + index, inside)
    weight = tl.load(master + index, inside)
    m += (g - m) * rate1
    v = v * beta2 + g * g * rate2
    weight = weight * decay - step_size * tl.div_rn(m, tl.sqrt_rn(v) * correction2 + eps)
    tl.store(exp_avg + index, m, inside)
    tl.store(exp_avg_sq + index, v, inside)
    tl.store(master + index, weight, inside)
    if rounded is not None:
        tl.store(rounded + index, weight, inside)
