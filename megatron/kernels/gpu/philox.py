"""Dropout masks and initial weights, from the counters that `kernels.philox` defines."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron.kernels.gpu.launch import launcher
from megatron.kernels.gpu.tiles import ceil_div
from megatron.kernels.philox import Dropout

#: The kernel parameters that must not be specialised on, among those of `dropout_arguments`.
DROPOUT_NUMBERS = ["seed", "threshold", "first_sample"]

_NORMALS_PER_PROGRAM = 256


def dropout_arguments(
    dropout: Dropout | None, like: Tensor
) -> tuple[int, int, Tensor | None, float, bool]:
    """A kernel's `seed, threshold, first_sample, gain, DROPS`."""
    if dropout is None:
        return 0, 0, None, 1.0, False
    first_sample = dropout.first_sample
    if isinstance(first_sample, int):
        first_sample = like.new_full((), first_sample, dtype=torch.int64)
    return dropout.key, dropout.threshold, first_sample, dropout.gain, True


@triton.jit
def keep_mask(
    seed: tl.tensor,
    threshold: tl.tensor,
    sample: tl.tensor,
    head: tl.tensor,
    row: tl.tensor,
    first_column: tl.tensor,
    TILE_COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Which elements of a tile survive. `row` is [row, 1]; `first_column` is a multiple of four."""
    block = first_column // 4 + tl.arange(0, TILE_COLUMNS // 4)[None, :]
    block, row = tl.broadcast(block, row)
    w0, w1, w2, w3 = random_words(seed, block, row, head, sample)
    words = tl.interleave(tl.interleave(w0, w2), tl.interleave(w1, w3))
    return words >= threshold.to(tl.uint32)


@triton.jit
def random_words(
    seed: tl.tensor, c0: tl.tensor, c1: tl.tensor, c2: tl.tensor, c3: tl.tensor
) -> Any:
    """`tl.philox`, but with one wide multiplication where that has a high and a low one."""
    c0, c1 = c0.to(tl.uint32), c1.to(tl.uint32)
    c2, c3 = tl.cast(c2, tl.uint32), tl.cast(c3, tl.uint32)
    k0, k1 = seed.to(tl.uint32), (seed.to(tl.uint64) >> 32).to(tl.uint32)
    for _ in tl.static_range(10):
        p0, p1 = c0.to(tl.uint64) * 0xD2511F53, c2.to(tl.uint64) * 0xCD9E8D57
        c0, c2 = (p1 >> 32).to(tl.uint32) ^ c1 ^ k0, (p0 >> 32).to(tl.uint32) ^ c3 ^ k1
        c1, c3 = p1.to(tl.uint32), p0.to(tl.uint32)
        k0 = tl.add(k0, 0x9E3779B9, sanitize_overflow=False)
        k1 = tl.add(k1, 0xBB67AE85, sanitize_overflow=False)
    return c0, c1, c2, c3


def fill_normal(out: Tensor, key: int, std: float, first_index: int, row_stride: int) -> None:
    size, columns = out.numel(), out.shape[1]
    launcher(_fill_normal, ceil_div(size, _NORMALS_PER_PROGRAM), warps=8)(
        out, size, columns, key, float(std), first_index, row_stride, _NORMALS_PER_PROGRAM
    )


@triton.jit(do_not_specialize=["out", "size", "columns", "key", "first_index", "row_stride"])
def _fill_normal(
    out: tl.tensor,
    size: tl.int64,
    columns: tl.int64,
    key: tl.int64,
    std: float,
    first_index: tl.int64,
    row_stride: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    element = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    index = first_index + element // columns * row_stride + element % columns
    w0, w1, w2, w3 = random_words(key, index >> 2, index >> 34, 0, 0)
    first_pair = (index & 2) == 0
    radius = tl.sqrt_rn(-2 * tl.log(_uniform(tl.where(first_pair, w0, w2))))
    angle = 6.283185307179586 * _uniform(tl.where(first_pair, w1, w3))
    normal = radius * tl.where((index & 1) == 0, tl.cos(angle), tl.sin(angle))
    tl.store(out + element, std * normal, element < size)


@triton.jit
def _uniform(word: tl.tensor) -> tl.tensor:
    return ((word >> 9).to(tl.float32) + 0.5) * 2.0**-23
