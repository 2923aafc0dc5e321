"""Choosing experts, and moving rows to and from them. No kernel here uses an atomic."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron.kernels.gpu.launch import launcher
from megatron.kernels.gpu.tiles import (
    Tile,
    band_and_columns,
    ceil_div,
    load_tile,
    power_of_two,
    rows_from,
    store_tile,
    whole_rows,
)

_CHOICES_A_STEP = 4096
_ELEMENTS_A_TILE, _MOST_COLUMNS = 2048, 512


def top_k(scores: Tensor, count: int) -> Tensor:
    *leading, columns = scores.shape
    best = scores.new_empty((*leading, count), dtype=torch.int64)
    rows, tile = scores.numel() // columns, whole_rows(columns, elements=1024, per_thread=8)
    tile.cover(_top_k, rows, columns)(scores.contiguous(), best, rows, count, columns)
    return best


def sort_by_expert(choices: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    places = choices.new_empty(choices.shape, dtype=torch.int32)
    ends = places.new_empty(experts)
    sort = launcher(_sort_by_expert, experts, warps=16, STEP=_CHOICES_A_STEP)
    sort(choices.contiguous(), places, ends, choices.numel())
    return places, ends


def spread_rows(x: Tensor, places: Tensor) -> Tensor:
    (tokens, columns), choices = x.shape, places.shape[1]
    out = x.new_empty(tokens * choices, columns)
    _tile(columns).cover(_spread_rows, tokens, columns)(x, places, out, tokens, choices, columns)
    return out


def sum_rows(rows: Tensor, places: Tensor, weights: Tensor | None) -> Tensor:
    (tokens, choices), columns = places.shape, rows.shape[1]
    out = rows.new_empty(tokens, columns)
    add_up = _tile(columns).cover(_sum_rows, tokens, columns)
    add_up(rows, places, weights, out, tokens, choices, columns)
    return out


def sum_rows_backward(
    grad: Tensor, rows: Tensor, places: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    (count, columns), grads = rows.shape, (torch.empty_like(rows), torch.empty_like(weights))
    height, width, warps = _tile(columns)
    programs = ceil_div(count, height)
    launch = launcher(_sum_rows_backward, programs, warps, TILE_ROWS=height, TILE_COLUMNS=width)
    launch(grad, rows, places, weights, *grads, count, places.shape[1], columns)
    return grads


def _tile(columns: int) -> Tile:
    width = min(power_of_two(columns), _MOST_COLUMNS)
    return Tile(_ELEMENTS_A_TILE // width, width, warps=4)


@triton.jit(do_not_specialize=["rows"])
def _top_k(
    scores: tl.tensor,
    best: tl.tensor,
    rows: int,
    COUNT: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    """Compares integers in the scores' order, which have room for NaN and below -inf."""
    TAKEN: tl.constexpr = -0x7FFFFFFF
    band, column = band_and_columns(COLUMNS, TILE_COLUMNS)
    row = rows_from(band * TILE_ROWS, TILE_ROWS)
    bits = load_tile(scores, row, column, rows, COLUMNS).to(tl.int32, bitcast=True)
    size = bits & 0x7FFFFFFF
    keys = tl.where(size > 0x7F800000, 0x7FFFFFFF, tl.where(bits < 0, -size, size))
    keys = tl.where(column < COLUMNS, keys, TAKEN)
    for choice in range(COUNT):
        is_best = keys == tl.max(keys, 1, keep_dims=True)
        first = tl.min(tl.where(is_best, column, COLUMNS), 1, keep_dims=True)
        tl.store(best + row.to(tl.int64) * COUNT + choice, first, row < rows)
        keys = tl.where(column == first, TAKEN, keys)


@triton.jit(do_not_specialize=["rows"])
def _sort_by_expert(
    choices: tl.tensor, places: tl.tensor, ends: tl.tensor, rows: int, STEP: tl.constexpr
) -> None:
    """A program counts the choices of lower experts than its own, and then numbers its own."""
    expert, lower = tl.program_id(0), tl.zeros((STEP,), tl.int32)
    for first in range(0, rows, STEP):
        at = first + tl.arange(0, STEP)
        lower += (tl.load(choices + at, at < rows, expert) < expert).to(tl.int32)
    end = tl.sum(lower)
    for first in range(0, rows, STEP):
        at = first + tl.arange(0, STEP)
        is_own = tl.load(choices + at, at < rows, -1) == expert
        tl.store(places + at, end + tl.cumsum(is_own.to(tl.int32)) - 1, is_own)
        end += tl.sum(is_own.to(tl.int32))
    tl.store(ends + expert, end)


@triton.jit
def _load_places(places: tl.tensor, at: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Beyond the last choice, or for a bad place, the row after the last: tiles skip that."""
    place = tl.load(places + at, at < count, -1)
    return tl.where(place < 0, count, place)


@triton.jit(do_not_specialize=["rows"])
def _spread_rows(
    x: tl.tensor,
    places: tl.tensor,
    out: tl.tensor,
    rows: int,
    CHOICES: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    band, column = band_and_columns(COLUMNS, TILE_COLUMNS)
    token = rows_from(band * TILE_ROWS, TILE_ROWS)
    tile = load_tile(x, token, column, rows, COLUMNS)
    for choice in tl.static_range(CHOICES):
        place = _load_places(places, token * CHOICES + choice, rows * CHOICES)
        store_tile(out, place, column, rows * CHOICES, COLUMNS, tile)


@triton.jit(do_not_specialize=["rows"])
def _sum_rows(
    terms: tl.tensor,
    places: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    rows: int,
    CHOICES: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    band, column = band_and_columns(COLUMNS, TILE_COLUMNS)
    token = rows_from(band * TILE_ROWS, TILE_ROWS)
    total = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
    for choice in tl.static_range(CHOICES):
        at, count = token * CHOICES + choice, rows * CHOICES
        term = load_tile(terms, _load_places(places, at, count), column, count, COLUMNS)
        if weights is not None:
            term *= tl.load(weights + at, at < count, 0.0)
        total += term
    store_tile(out, token, column, rows, COLUMNS, total)


@triton.jit(do_not_specialize=["rows"])
def _sum_rows_backward(
    grad: tl.tensor,
    terms: tl.tensor,
    places: tl.tensor,
    weights: tl.tensor,
    grad_terms: tl.tensor,
    grad_weights: tl.tensor,
    rows: int,
    CHOICES: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    """A program takes a few choices, with all their columns."""
    at = rows_from(tl.program_id(0) * TILE_ROWS, TILE_ROWS)
    place, weight = _load_places(places, at, rows), tl.load(weights + at, at < rows, 0.0)
    products = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
    for first in range(0, COLUMNS, TILE_COLUMNS):
        column = first + tl.arange(0, TILE_COLUMNS)[None, :]
        of_token = load_tile(grad, at // CHOICES, column, rows // CHOICES, COLUMNS)
        products += of_token * load_tile(terms, place, column, rows, COLUMNS)
        store_tile(grad_terms, place, column, rows, COLUMNS, of_token * weight)
    tl.store(grad_weights + at, tl.sum(products, 1, keep_dims=True), at < rows)
