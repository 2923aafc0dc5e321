"""Causal attention with an online softmax: the matrix of scores never leaves the chip."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron.kernels.gpu.attention_tiles import (
    VARYING,
    Walk,
    dense_head_of,
    dot,
    head_of,
    launch,
    load_rows,
    locate,
    logits_of,
    store_rows,
)
from megatron.kernels.gpu.philox import keep_mask
from megatron.kernels.specs import Scores

_WALKS = {64: Walk(128, 64, 8, 3), 128: Walk(64, 64, 4, 2), 256: Walk(64, 32, 4, 1)}


def attention_forward(
    query: Tensor, key: Tensor, value: Tensor, scores: Scores
) -> tuple[Tensor, Tensor]:
    """The mixed values, and log2 of each softmax's denominator as [sample, head, position]."""
    samples, positions, heads, _ = query.shape
    out = query.new_empty(query.shape)
    log_totals = query.new_empty(samples, heads, positions, dtype=torch.float32)
    launch(_attention_forward, _WALKS, query, key, value, scores, out, log_totals, held_heads=heads)
    return out, log_totals


@triton.jit(do_not_specialize=VARYING)
def _attention_forward(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    out: tl.tensor,
    log_totals: tl.tensor,
    slopes: tl.tensor,
    starts: tl.tensor,
    query_strides: tl.tuple,
    key_strides: tl.tuple,
    value_strides: tl.tuple,
    positions: int,
    scale: float,
    first_head: int,
    seed: tl.int64,
    threshold: tl.int64,
    first_sample: tl.tensor,
    gain: float,
    DROPS: tl.constexpr,
    HEADS: tl.constexpr,
    SHARING: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    sample, head, first = locate(positions, HEADS, TILE, REVERSE=True)
    queries = head_of(query, query_strides, sample, head, positions)
    keys = head_of(key, key_strides, sample, head // SHARING, positions)
    values = head_of(value, value_strides, sample, head // SHARING, positions)
    q, query_at = (
        load_rows(queries, first, TILE, CHANNELS, WIDTH),
        first + tl.arange(0, TILE)[:, None],
    )
    slope = None if slopes is None else tl.load(slopes + head)
    start = (
        None
        if starts is None
        else tl.load(starts + sample * positions + query_at, query_at < positions, first)
    )
    earliest = 0 if starts is None else tl.min(start) // STEP * STEP

    peak = tl.full((TILE,), -1e38, tl.float32)  # Finite, for steps in which a row sees no key.
    total = tl.zeros((TILE,), tl.float32)
    mixed = tl.zeros((TILE, WIDTH), tl.float32)
    for DIAGONAL in tl.static_range(2):
        for at in range(first if DIAGONAL else earliest, first + DIAGONAL * TILE, STEP):
            products = dot(q, load_rows(keys, at, STEP, CHANNELS, WIDTH).T)
            key_at = at + tl.arange(0, STEP)[None, :]
            logits = logits_of(products, query_at, key_at, scale, slope, start, DIAGONAL)
            higher = tl.maximum(peak, tl.max(logits, 1))
            weights, fading = tl.exp2(logits - higher[:, None]), tl.exp2(peak - higher)
            peak, total = higher, total * fading + tl.sum(weights, 1)
            if DROPS:
                keep = keep_mask(
                    seed,
                    threshold,
                    tl.load(first_sample) + sample,
                    first_head + head,
                    query_at,
                    at,
                    STEP,
                )
                weights = tl.where(keep, weights, 0.0)
            v = load_rows(values, at, STEP, CHANNELS, WIDTH)
            mixed = dot(weights, v, mixed * fading[:, None])

    outs = dense_head_of(out, sample, head, positions, HEADS, CHANNELS)
    store_rows(outs, first, mixed * (gain / total)[:, None], CHANNELS)
    log_totals += (sample * HEADS + head) * positions
    tl.store(log_totals + query_at, (peak + tl.log2(total))[:, None], query_at < positions)
