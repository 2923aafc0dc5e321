"""The causal softmax of attention, with its masks and dropout. Both passes work in place."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron.kernels.gpu.philox import DROPOUT_NUMBERS, dropout_arguments, keep_mask
from megatron.kernels.gpu.tiles import Tile, rows_from, store_tile, whole_rows
from megatron.kernels.specs import AttentionOptions

_VARYING = ["rows", "heads", "queries", "first_head", "first_query", *DROPOUT_NUMBERS]


def _tile(keys: int) -> Tile:
    return whole_rows(keys, elements=2048, per_thread=16)


def softmax_forward(
    products: Tensor, options: AttentionOptions, first_query: int
) -> tuple[Tensor, Tensor]:
    dropped = products if options.dropout is None else torch.empty_like(products)
    starts = options.document_start
    masks = options.alibi_slopes, starts, 0 if starts is None else starts.stride(0), options.window
    _launch(_softmax_forward, options, first_query, products, dropped, *masks)
    return products, dropped


def softmax_backward(
    grad: Tensor, probabilities: Tensor, options: AttentionOptions, first_query: int
) -> tuple[Tensor, Tensor]:
    dropped = probabilities if options.dropout is None else torch.empty_like(grad)
    _launch(_softmax_backward, options, first_query, grad, probabilities, dropped)
    return grad, dropped


def _launch(
    kernel: Any, options: AttentionOptions, first_query: int, x: Tensor, *others: Any
) -> None:
    samples, heads, queries, keys = x.shape
    rows = samples * heads * queries
    place = rows, heads, queries, keys, options.first_head, first_query
    _tile(keys).cover(kernel, rows, keys)(
        x, *others, *place, float(options.scale), *dropout_arguments(options.dropout, x)
    )


@triton.jit(do_not_specialize=["start_stride", "window", *_VARYING])
def _softmax_forward(
    products: tl.tensor,
    dropped: tl.tensor,
    slopes: tl.tensor,
    starts: tl.tensor,
    start_stride: int,
    window: tl.tensor,
    rows: int,
    heads: int,
    queries: int,
    keys: int,
    first_head: int,
    first_query: int,
    scale: float,
    seed: tl.int64,
    threshold: tl.int64,
    first_sample: tl.tensor,
    gain: float,
    DROPS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    row = rows_from(tl.program_id(0) * TILE_ROWS, TILE_ROWS)
    column = tl.arange(0, TILE_COLUMNS)[None, :]
    sample, head, query = row // queries // heads, row // queries % heads, row % queries
    query += first_query
    logits = _load_causal(products, row, column, rows, keys, query) * scale
    if slopes is not None:
        logits -= tl.load(slopes + head) * (query - column)
    visible = (column <= query) & (column < keys)
    if starts is not None:
        visible &= column >= tl.load(starts + sample * start_stride + query, row < rows, 0)
    if window is not None:
        visible &= column > query - window
    logits = tl.where(visible, logits, -float("inf"))
    weights = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
    p = weights * (1 / tl.sum(weights, 1, keep_dims=True))
    store_tile(products, row, column, rows, keys, p)
    if DROPS:
        sample, head = tl.load(first_sample) + sample, first_head + head
        keep = keep_mask(seed, threshold, sample, head, query, 0, TILE_COLUMNS)
        store_tile(dropped, row, column, rows, keys, tl.where(keep, p * gain, 0.0))


@triton.jit(do_not_specialize=_VARYING)
def _softmax_backward(
    grad: tl.tensor,
    probabilities: tl.tensor,
    dropped: tl.tensor,
    rows: int,
    heads: int,
    queries: int,
    keys: int,
    first_head: int,
    first_query: int,
    scale: float,
    seed: tl.int64,
    threshold: tl.int64,
    first_sample: tl.tensor,
    gain: float,
    DROPS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    row = rows_from(tl.program_id(0) * TILE_ROWS, TILE_ROWS)
    column = tl.arange(0, TILE_COLUMNS)[None, :]
    query = first_query + row % queries
    p = _load_causal(probabilities, row, column, rows, keys, query)
    weighted = _load_causal(grad, row, column, rows, keys, query) * p
    if DROPS:
        sample, head = (
            tl.load(first_sample) + row // queries // heads,
            first_head + row // queries % heads,
        )
        keep = keep_mask(seed, threshold, sample, head, query, 0, TILE_COLUMNS)
        weighted = tl.where(keep, weighted * gain, 0.0)
        store_tile(dropped, row, column, rows, keys, tl.where(keep, p * gain, 0.0))
    grad_products = (weighted - p * tl.sum(weighted, 1, keep_dims=True)) * scale
    store_tile(grad, row, column, rows, keys, grad_products)


@triton.jit
def _load_causal(
    matrix: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    rows: tl.tensor,
    keys: tl.tensor,
    query: tl.tensor,
) -> tl.tensor:
    """Rows as far as the diagonal, rounded up to 16 columns so that the loads stay wide."""
    wanted = (row < rows) & (column < keys) & (column < (query // 16 + 1) * 16)
    return tl.load(matrix + row.to(tl.int64) * keys + column, wanted, 0.0).to(tl.float32)
