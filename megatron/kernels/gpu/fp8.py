"""Casts to FP8, and their products.

The kernels that take several matrices have a fixed number of slots, and read the sizes at run time,
so that one binary serves a whole model. A spare slot has no columns.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron.config.divisors import round_up
from megatron.config.fp8 import FP8_MULTIPLE
from megatron.kernels.gpu.launch import launcher
from megatron.kernels.gpu.tiles import Tile, ceil_div, power_of_two, rows_from
from megatron.kernels.specs import FP8_MATRICES_A_LAUNCH, Cast, WeightCasts

T = TypeVar("T")

#: The arguments of `store_cast` in a kernel that casts nothing.
NO_CAST = None, None

_WIDEST_TILE = 4096
_WEIGHT_TILE = Tile(rows=32, columns=128, warps=4)
_TRANSPOSE_TILE = Tile(rows=128, columns=128, warps=4)
_SCALES_A_STEP = tl.constexpr(2048)
_ADDED_A_STEP = 4096
#: They take turns at the tiles. An H100 or a B200 has the registers to run so many at once.
_PROGRAMS = 396

_MULTIPLE = tl.constexpr(FP8_MULTIPLE)
_SLOTS = tl.constexpr(FP8_MATRICES_A_LAUNCH)
# The bits of float32 numbers. Magnitudes have the order of their bits, with NaN above infinity.
_ONE, _INFINITY, _NAN = (tl.constexpr(bits) for bits in (0x3F800000, 0x7F800000, 0x7FC00000))


def cast_rows(x: Tensor, dtype: torch.dtype) -> Cast:
    cast, columns = Cast.empty(x, dtype), x.shape[-1]
    rows, width = x.numel() // columns, min(_WIDEST_TILE, power_of_two(columns))
    Tile(_WIDEST_TILE // width, width, warps=8).cover(_cast_rows, rows, 1)(x, *cast, rows, columns)
    return cast


def cast_weights(weights: Sequence[Tensor], casts: Sequence[WeightCasts]) -> None:
    for first in range(0, len(weights), FP8_MATRICES_A_LAUNCH):
        some = slice(first, first + FP8_MATRICES_A_LAUNCH)
        straight, transposed = zip(*casts[some], strict=True)
        outputs, inputs = zip(*(weight.shape for weight in weights[some]), strict=True)
        bands = ceil_div(max(outputs + inputs), _WEIGHT_TILE.rows)
        _WEIGHT_TILE.cover(_cast_weights, 2 * FP8_MATRICES_A_LAUNCH * bands, 1, band_rows=1)(
            _slots(weights[some]),
            *_slots_of(straight),
            *((None, None) if transposed[0] is None else _slots_of(transposed)),
            _slots(outputs, spare=0),
            _slots(inputs, spare=0),
        )


def transpose_casts(pairs: Sequence[tuple[Cast, Cast]]) -> list[tuple[Cast, Cast]]:
    results = [(_empty_transpose(grad), _empty_transpose(x)) for grad, x in pairs]
    arguments: list[object] = []
    for side in range(2):
        casts = [pair[side] for pair in pairs]
        arguments += *_slots_of(casts), *_slots_of([pair[side] for pair in results])
        arguments.append(_slots([cast.values.shape[1] for cast in casts], spare=0))
    # Triton would specialise on the integers in a tuple. Floats count exactly up to 2**24 tokens.
    rows = _slots([float(len(grad.values)) for grad, _ in pairs], spare=0.0)
    _TRANSPOSE_TILE.cover(_transpose_casts, _PROGRAMS, 1, band_rows=1)(*arguments, rows)
    return results


def scaled_matmul(out: Tensor, a: Cast, b: Cast, bias: Tensor | None, is_fast: bool) -> None:
    # cuBLAS wants aligned scales, and those of a second chunk of tokens may not be.
    scales = a.scales.clone() if a.scales.data_ptr() % 16 else a.scales
    torch._scaled_mm(
        a.values,
        b.values.t(),
        scales,
        b.scales.view(1, -1),
        bias,
        out_dtype=out.dtype,
        use_fast_accum=is_fast,
        out=out,
    )


def add_products(totals: Sequence[Tensor], products: Sequence[Tensor]) -> None:
    sizes = _slots([total.numel() for total in totals], spare=0)
    launcher(_add_products, 2 * _PROGRAMS, 8, STEP=_ADDED_A_STEP)(
        _slots(totals), _slots(products), sizes
    )


def _empty_transpose(cast: Cast) -> Cast:
    rows, columns = cast.values.shape
    values = cast.values.new_empty(columns, round_up(rows, FP8_MULTIPLE))
    return Cast(values, cast.scales.new_empty(1, 1))


def _slots(items: Sequence[T], spare: T | None = None) -> tuple[T, ...]:
    assert len(items) <= FP8_MATRICES_A_LAUNCH
    return *items, *[items[0] if spare is None else spare] * (FP8_MATRICES_A_LAUNCH - len(items))


def _slots_of(casts: Sequence[Any]) -> tuple[tuple[Tensor, ...], ...]:
    """The casts' values, and their scales."""
    return tuple(zip(*_slots(casts), strict=True))


@triton.jit
def store_cast(
    values: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    tile: tl.tensor,
) -> None:
    """Stores the cast of a tile of whole rows, if it is wanted, as `out` has rounded them."""
    if values is not None:
        inside, rounded = (row < rows) & (column < columns), tile.to(out.dtype.element_ty)
        largest = tl.max(tl.where(inside, _magnitude(rounded), 0), 1, keep_dims=True)
        scale = _scale_bits(largest, values)
        tl.store(scales + row, scale.to(tl.float32, bitcast=True), row < rows)
        scaled = rounded.to(tl.float32) * _ratio(_ONE, scale)
        tl.store(values + row.to(tl.int64) * columns + column, _narrow(scaled, values), inside)


@triton.jit
def _magnitude(x: tl.tensor) -> tl.tensor:
    """The bits of |x| in float32. A maximum of floats would pass over a NaN."""
    return x.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _scale_bits(largest: tl.tensor, values: tl.tensor) -> tl.tensor:
    # The formats end at 1.75 * 2**8 and 1.75 * 2**15. A mantissa above 1.75 carries in this sum.
    top = 8 if values.dtype.element_ty == tl.float8e4nv else 15
    exponent = tl.maximum(((tl.minimum(largest, _INFINITY) + 0x1FFFFF) >> 23) - top, 1)
    return tl.where(largest < _INFINITY, exponent << 23, _NAN)


@triton.jit
def _ratio(above: tl.tensor, below: tl.tensor) -> tl.tensor:
    """The exact quotient of two scales, from their bits. Triton's division is approximate."""
    bits = tl.where(below < _INFINITY, tl.maximum(above - below + _ONE, 0), _NAN)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _narrow(x: tl.tensor, values: tl.tensor) -> tl.tensor:
    return x.to(values.dtype.element_ty, fp_downcast_rounding="rtne")


@triton.jit
def _cast_band(
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    band: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    IS_TRANSPOSED: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    """Casts a band of x, or of its transpose. The second of its two passes reads from the cache."""
    row = rows_from(band * TILE_ROWS, TILE_ROWS).to(tl.int64)
    column = tl.arange(0, TILE_COLUMNS)[None, :].to(tl.int64)
    if IS_TRANSPOSED:
        tile, step = x + row + column * rows, tl.cast(rows, tl.int64)
    else:
        tile, step = x + row * columns + column, 1
    largest = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.int32)
    for first in range(0, columns, TILE_COLUMNS):
        inside = (row < rows) & (first + column < columns)
        largest = tl.maximum(largest, _magnitude(tl.load(tile + first * step, inside, 0.0)))
    scale = _scale_bits(tl.max(largest, 1, keep_dims=True), values)
    tl.store(scales + row, scale.to(tl.float32, bitcast=True), row < rows)
    for first in range(0, columns, TILE_COLUMNS):
        inside = (row < rows) & (first + column < columns)
        scaled = tl.load(tile + first * step, inside, 0.0).to(tl.float32) * _ratio(_ONE, scale)
        tl.store(values + row * columns + first + column, _narrow(scaled, values), inside)


@triton.jit(do_not_specialize=["rows"])
def _cast_rows(
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    rows: int,
    COLUMNS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    _cast_band(x, values, scales, tl.program_id(0), rows, COLUMNS, False, TILE_ROWS, TILE_COLUMNS)


@triton.jit
def _cast_weights(
    weights: tl.tuple,
    values: tl.tuple,
    scales: tl.tuple,
    transposed_values: tl.tuple,
    transposed_scales: tl.tuple,
    outputs: tl.tuple,
    inputs: tl.tuple,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    """A program casts one band of one weight, or of its transpose."""
    band, turn = tl.program_id(0) // (2 * _SLOTS), tl.program_id(0) % (2 * _SLOTS)
    for SLOT in tl.static_range(_SLOTS):
        weight, rows, columns = weights[SLOT], outputs[SLOT], inputs[SLOT]
        if (turn == 2 * SLOT) & (band * TILE_ROWS < rows):
            cast = values[SLOT], scales[SLOT]
            _cast_band(weight, *cast, band, rows, columns, False, TILE_ROWS, TILE_COLUMNS)
        if transposed_values is not None:  # noqa: SIM102 (the first test is the compiler's)
            if (turn == 2 * SLOT + 1) & (band * TILE_ROWS < columns):
                cast = transposed_values[SLOT], transposed_scales[SLOT]
                _cast_band(weight, *cast, band, columns, rows, True, TILE_ROWS, TILE_COLUMNS)


@triton.jit
def _transpose_casts(
    grads: tl.tuple,
    grad_scales: tl.tuple,
    new_grads: tl.tuple,
    new_grad_scales: tl.tuple,
    outputs: tl.tuple,
    xs: tl.tuple,
    x_scales: tl.tuple,
    new_xs: tl.tuple,
    new_x_scales: tl.tuple,
    inputs: tl.tuple,
    tokens: tl.tuple,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    for SLOT in tl.static_range(_SLOTS):
        rows = tl.cast(tokens[SLOT], tl.int32)
        grad = grads[SLOT], grad_scales[SLOT], new_grads[SLOT], new_grad_scales[SLOT]
        _transpose(*grad, rows, outputs[SLOT], TILE_ROWS, TILE_COLUMNS)
        x = xs[SLOT], x_scales[SLOT], new_xs[SLOT], new_x_scales[SLOT]
        _transpose(*x, rows, inputs[SLOT], TILE_ROWS, TILE_COLUMNS)


@triton.jit
def _transpose(
    values: tl.tensor,
    scales: tl.tensor,
    new_values: tl.tensor,
    new_scale: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    stripes, padded = tl.cdiv(columns, TILE_COLUMNS), tl.cdiv(rows, _MULTIPLE) * _MULTIPLE
    tiles = tl.cdiv(rows, TILE_ROWS) * stripes
    if tl.program_id(0) < tiles:
        highest = tl.zeros((_SCALES_A_STEP,), tl.int32)
        for first in range(0, rows, _SCALES_A_STEP):
            place = first + tl.arange(0, _SCALES_A_STEP)
            highest = tl.maximum(highest, _magnitude(tl.load(scales + place, place < rows, 0.0)))
        scale = tl.max(highest)
        tl.store(new_scale, scale.to(tl.float32, bitcast=True), tl.program_id(0) == 0)
        for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
            row = rows_from(tile // stripes * TILE_ROWS, TILE_ROWS)
            column = tile % stripes * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[None, :]
            inside = (row < rows) & (column < columns)
            old = tl.load(values + row.to(tl.int64) * columns + column, inside, 0.0).to(tl.float32)
            moved = old * _ratio(_magnitude(tl.load(scales + row, row < rows, 0.0)), scale)
            target = new_values + column.to(tl.int64) * padded + row
            tl.store(target, _narrow(moved, values), (row < padded) & (column < columns))


@triton.jit
def _add_products(
    totals: tl.tuple, products: tl.tuple, sizes: tl.tuple, STEP: tl.constexpr
) -> None:
    for SLOT in tl.static_range(_SLOTS):
        for step in range(tl.program_id(0), tl.cdiv(sizes[SLOT], STEP), tl.num_programs(0)):
            place = step * STEP + tl.arange(0, STEP)
            total, inside = totals[SLOT] + place, place < sizes[SLOT]
            tl.store(
                total, tl.load(total, inside) + tl.load(products[SLOT] + place, inside), inside
            )
