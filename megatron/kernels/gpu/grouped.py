"""The experts' products, each in one launch. The host never learns the groups' sizes.

It launches as many programs as any sharing of the rows could need. Each finds its expert in `ends`,
and the spare ones do nothing. No binary depends on the number of rows or of experts.

Hopper's tiles were timed on an H100. The others are from the compiler's count of registers.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from megatron.kernels.gpu.card import WITH_LARGE_SHARED_MEMORY, generation
from megatron.kernels.gpu.launch import launcher
from megatron.kernels.gpu.tiles import (
    Tile,
    band_and_columns,
    ceil_div,
    load_tile,
    load_vector,
    rows_from,
    store_tile,
)


class Tiling(NamedTuple):
    """The tile of a product that a program sums, and how many terms it takes at a step."""

    rows: int
    columns: int
    step: int
    warps: int
    stages: int
    precision: str = "ieee"

    def launcher(self, kernel: Any, programs: int) -> Callable[..., None]:
        sizes = {"TILE_ROWS": self.rows, "TILE_COLUMNS": self.columns, "STEP": self.step}
        options = {"PRECISION": self.precision, "num_stages": self.stages}
        return launcher(kernel, programs, self.warps, **sizes, **options)


_HOPPER = Tiling(128, 256, 64, 8, 4)
#: A weight's gradient has few terms, so two smaller programs share a multiprocessor: one multiplies
#: while the other adds to the bucket.
_HOPPER_WEIGHTS = Tiling(128, 128, 64, 4, 3)
_AMPERE = Tiling(128, 128, 32, 8, 4)
_TF32 = Tiling(128, 64, 32, 4, 3, "tf32")
_WITHOUT_TENSOR_CORES = Tiling(64, 64, 16, 4, 2)
_SUMS_TILE = Tile(rows=64, columns=64, warps=4)

#: Programs that run together take so many tiles of rows, and share a weight in the L2 cache.
_BAND = tl.constexpr(8)
_ENDS_A_STEP = tl.constexpr(256)
#: torch's kernel prepares all groups in one block of threads.
_MOST_EXPERTS_FOR_TORCH = 1023


def grouped_project(x: Tensor, weight: Tensor, bias: Tensor | None, ends: Tensor) -> Tensor:
    return _multiply(x, weight.mT, bias, ends)


def grouped_matmul(grad: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    return _multiply(grad, weight, None, ends)


def add_grouped_weight_gradient(total: Tensor, grad: Tensor, x: Tensor, ends: Tensor) -> None:
    (experts, outputs, inputs), tiling = total.shape, _tiling(x, _HOPPER_WEIGHTS)
    programs = experts * ceil_div(outputs, tiling.rows) * ceil_div(inputs, tiling.columns)
    tiling.launcher(_add_weight_gradient, programs)(total, grad, x, ends, len(x), outputs, inputs)


def add_grouped_column_sums(bias_sum: Tensor, grad: Tensor, ends: Tensor) -> None:
    experts, columns = bias_sum.shape
    add = _SUMS_TILE.cover(_add_grouped_column_sums, experts, columns, band_rows=1)
    add(bias_sum, grad, ends, len(grad), columns)


def _multiply(x: Tensor, right: Tensor, bias: Tensor | None, ends: Tensor) -> Tensor:
    """x @ right + bias, for `right` [expert, depth, column]."""
    (experts, depth, columns), rows = right.shape, len(x)
    if not rows:
        return x.new_empty(0, columns)
    if bias is None and _suits_torch(x, right):
        return F.grouped_mm(x, right, offs=ends)
    out, tiling = x.new_empty(rows, columns), _tiling(x, _HOPPER)
    slots = ceil_div(rows // tiling.rows + experts, _BAND.value) * _BAND.value
    launch = tiling.launcher(_grouped_multiply, slots * ceil_div(columns, tiling.columns))
    launch(x, right, bias, ends, out, rows, experts, depth, columns, *right.stride()[1:])
    return out


def _suits_torch(x: Tensor, right: Tensor) -> bool:
    """Whether torch has one CUTLASS kernel for it. Anywhere else it reads `ends` on the host."""
    experts, depth, columns = right.shape
    has_kernel = x.dtype == torch.bfloat16 and generation(x.device) in (9, 10)
    is_aligned = not (depth % 8 or columns % 8 or x.data_ptr() % 16 or right.data_ptr() % 16)
    return has_kernel and is_aligned and experts <= _MOST_EXPERTS_FOR_TORCH


def _tiling(x: Tensor, on_hopper: Tiling) -> Tiling:
    if generation(x.device) < 8:
        return _WITHOUT_TENSOR_CORES
    if x.dtype == torch.float32:
        is_tf32 = torch.get_float32_matmul_precision() != "highest"
        return _TF32 if is_tf32 else _WITHOUT_TENSOR_CORES
    return on_hopper if generation(x.device) in WITH_LARGE_SHARED_MEMORY else _AMPERE


@triton.jit
def _rows_of(ends: tl.tensor, expert: tl.tensor, rows: tl.tensor) -> Any:
    """An expert's first row and its end. Bad `ends` cannot lead outside the rows."""
    first = tl.load(ends + expert - 1, expert > 0, 0)
    return tl.maximum(first, 0), tl.minimum(tl.load(ends + expert), rows)


@triton.jit
def _load(
    matrix: tl.tensor, row: tl.tensor, column: tl.tensor, end: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    """A tile in its own dtype, for the tensor cores."""
    inside = (row < end) & (column < columns)
    return tl.load(matrix + row.to(tl.int64) * columns + column, inside, 0.0)


@triton.jit(do_not_specialize=["rows", "experts"])
def _grouped_multiply(
    x: tl.tensor,
    weights: tl.tensor,
    biases: tl.tensor,
    ends: tl.tensor,
    out: tl.tensor,
    rows: int,
    experts: int,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH_STRIDE: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Expert e's tiles of rows take the slots from first row // TILE_ROWS + e on."""
    program, stripes = tl.program_id(0), tl.cdiv(COLUMNS, TILE_COLUMNS)
    slot = program // (_BAND * stripes) * _BAND + program % _BAND
    column = program // _BAND % stripes * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[None, :]
    expert = tl.zeros((), tl.int32)
    for some in range(0, experts - 1, _ENDS_A_STEP):
        each = some + tl.arange(0, _ENDS_A_STEP)
        last_slots = tl.load(ends + each, each < experts - 1, 0) // TILE_ROWS + each
        expert += tl.sum(((last_slots < slot) & (each < experts - 1)).to(tl.int32))
    start, end = _rows_of(ends, expert, rows)
    first = start + (slot - start // TILE_ROWS - expert) * TILE_ROWS
    if (first >= start) & (first < end):
        row = rows_from(first, TILE_ROWS)
        weight = weights + expert.to(tl.int64) * DEPTH * COLUMNS
        weight += column.to(tl.int64) * COLUMN_STRIDE
        total = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
        for first_term in range(0, DEPTH, STEP):
            term = first_term + tl.arange(0, STEP)
            left = _load(x, row, term[None, :], end, DEPTH)
            inside = (term[:, None] < DEPTH) & (column < COLUMNS)
            right = tl.load(weight + term[:, None].to(tl.int64) * DEPTH_STRIDE, inside, 0.0)
            total = tl.dot(left, right, total, input_precision=PRECISION)
        if biases is not None:
            total += load_vector(biases + expert * COLUMNS, column, COLUMNS)
        store_tile(out, row, column, end, COLUMNS, total)


@triton.jit(do_not_specialize=["rows"])
def _add_weight_gradient(
    totals: tl.tensor,
    grad: tl.tensor,
    x: tl.tensor,
    ends: tl.tensor,
    rows: int,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A program sums one tile over all its expert's rows, so the result repeats bit for bit."""
    band, column = band_and_columns(INPUTS, TILE_COLUMNS)
    expert = band // tl.cdiv(OUTPUTS, TILE_ROWS)
    output = rows_from(band % tl.cdiv(OUTPUTS, TILE_ROWS) * TILE_ROWS, TILE_ROWS)
    start, end = _rows_of(ends, expert, rows)
    if start < end:
        total = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
        for first in range(start, end, STEP):
            row = first + tl.arange(0, STEP)
            left = _load(grad, row[None, :], output, end, OUTPUTS)
            right = _load(x, row[:, None], column, end, INPUTS)
            total = tl.dot(left, right, total, input_precision=PRECISION)
        own = totals + expert.to(tl.int64) * OUTPUTS * INPUTS
        total += load_tile(own, output, column, OUTPUTS, INPUTS)
        store_tile(own, output, column, OUTPUTS, INPUTS, total)


@triton.jit(do_not_specialize=["rows"])
def _add_grouped_column_sums(
    totals: tl.tensor,
    grad: tl.tensor,
    ends: tl.tensor,
    rows: int,
    COLUMNS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    expert, column = band_and_columns(COLUMNS, TILE_COLUMNS)
    start, end = _rows_of(ends, expert, rows)
    tiles = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
    for first in range(start, end, TILE_ROWS):
        tiles += load_tile(grad, rows_from(first, TILE_ROWS), column, end, COLUMNS)
    own = totals + expert * COLUMNS
    total = load_vector(own, column, COLUMNS) + tl.sum(tiles, 0, keep_dims=True)
    tl.store(own + column, total, column < COLUMNS)
