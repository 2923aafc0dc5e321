"""The gradient norm and AdamW."""

import torch
from torch import Tensor

from megatron.kernels.cpu.column_sums import chunk_count
from megatron.kernels.native import FLOAT32, expect, launch
from megatron.kernels.specs import AdamStep

_ELEMENTS_A_CHUNK = 1 << 14


def sum_of_squares(*flats: Tensor) -> Tensor:
    chunks = [chunk_count(x.numel(), _ELEMENTS_A_CHUNK) for x in flats]
    partials = flats[0].new_empty(sum(chunks), dtype=torch.float64)
    for x, count, sums in zip(flats, chunks, partials.split(chunks), strict=True):
        expect(x.shape, x)
        launch("sum_of_squares", sums, count, x, x.numel())
    return partials.sum()


def adamw(
    master: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    rounded: Tensor | None,
    step: AdamStep,
) -> None:
    expect(master.shape, master, exp_avg, exp_avg_sq, dtypes=FLOAT32)
    expect(master.shape, grad, rounded)
    launch("adamw", master, grad, exp_avg, exp_avg_sq, rounded, master.numel(), step)
