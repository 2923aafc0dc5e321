"""The gradients of tiled attention.

One kernel holds queries and one holds keys, and both make the probabilities anew. That costs two
more matrix products than adding into the queries' gradient with atomics, and repeats bit for bit.
"""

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

_QUERY_WALKS = {64: Walk(128, 64, 8, 3), 128: Walk(64, 32, 4, 3), 256: Walk(32, 32, 4, 1)}
_KEY_WALKS = {64: Walk(64, 64, 4, 3), 128: Walk(64, 32, 4, 3), 256: Walk(32, 32, 4, 1)}


def attention_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    log_totals: Tensor,
    scores: Scores,
    grad_query: Tensor,
    grad_key: Tensor,
    grad_value: Tensor,
) -> None:
    # The mean of a row's probability gradients under its softmax. The first kernel fills it.
    baselines = torch.empty_like(log_totals)
    inputs = query, key, value, scores, grad, log_totals, baselines
    launch(_query_gradient, _QUERY_WALKS, *inputs, out, grad_query, held_heads=query.shape[2])
    launch(_key_value_gradients, _KEY_WALKS, *inputs, grad_key, grad_value, held_heads=key.shape[2])


@triton.jit(do_not_specialize=VARYING)
def _query_gradient(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    grad: tl.tensor,
    log_totals: tl.tensor,
    baselines: tl.tensor,
    out: tl.tensor,
    grad_query: tl.tensor,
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
    grads = dense_head_of(grad, sample, head, positions, HEADS, CHANNELS)
    outs = dense_head_of(out, sample, head, positions, HEADS, CHANNELS)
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

    dy = load_rows(grads, first, TILE, CHANNELS, WIDTH)
    y = load_rows(outs, first, TILE, CHANNELS, WIDTH)
    baseline = tl.sum(dy.to(tl.float32) * y.to(tl.float32), 1, keep_dims=True)
    row = (sample * HEADS + head) * positions + query_at
    tl.store(baselines + row, baseline, query_at < positions)
    log_total = tl.load(log_totals + row, query_at < positions, float("inf"))

    dq = tl.zeros((TILE, WIDTH), tl.float32)
    for DIAGONAL in tl.static_range(2):
        for at in range(first if DIAGONAL else earliest, first + DIAGONAL * TILE, STEP):
            k, key_at = load_rows(keys, at, STEP, CHANNELS, WIDTH), at + tl.arange(0, STEP)[None, :]
            logits = logits_of(dot(q, k.T), query_at, key_at, scale, slope, start, DIAGONAL)
            dp = dot(dy, load_rows(values, at, STEP, CHANNELS, WIDTH).T)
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
                dp = tl.where(keep, dp * gain, 0.0)
            dq = dot(tl.exp2(logits - log_total) * (dp - baseline), k, dq)

    grad_queries = head_of(grad_query, query_strides, sample, head, positions)
    store_rows(grad_queries, first, dq * scale, CHANNELS)


@triton.jit(do_not_specialize=VARYING)
def _key_value_gradients(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    grad: tl.tensor,
    log_totals: tl.tensor,
    baselines: tl.tensor,
    grad_key: tl.tensor,
    grad_value: tl.tensor,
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
    """Scores are [key, query] here, so that they enter each product from the left, in registers."""
    GROUPS: tl.constexpr = HEADS // SHARING
    sample, group, first = locate(positions, GROUPS, TILE, REVERSE=False)
    k = load_rows(head_of(key, key_strides, sample, group, positions), first, TILE, CHANNELS, WIDTH)
    values = head_of(value, value_strides, sample, group, positions)
    v, key_at = load_rows(values, first, TILE, CHANNELS, WIDTH), first + tl.arange(0, TILE)[:, None]
    end = positions
    if starts is not None:
        starts += sample * positions
        end = _end_of_readers(starts, first + TILE, positions)

    dk, dv = tl.zeros((TILE, WIDTH), tl.float32), tl.zeros((TILE, WIDTH), tl.float32)
    for member in range(SHARING):
        head = group * SHARING + member
        queries = head_of(query, query_strides, sample, head, positions)
        grads = dense_head_of(grad, sample, head, positions, HEADS, CHANNELS)
        slope = None if slopes is None else tl.load(slopes + head)
        first_row = (sample * HEADS + head) * positions
        for BELOW in tl.static_range(2):
            for at in range(first + BELOW * TILE, end if BELOW else first + TILE, STEP):
                q = load_rows(queries, at, STEP, CHANNELS, WIDTH)
                dy = load_rows(grads, at, STEP, CHANNELS, WIDTH)
                query_at = at + tl.arange(0, STEP)
                inside = query_at < positions
                log_total = tl.load(log_totals + first_row + query_at, inside, float("inf"))
                baseline = tl.load(baselines + first_row + query_at, inside, 0.0)
                start = None if starts is None else tl.load(starts + query_at, inside, 0)[None, :]
                logits = logits_of(
                    dot(k, q.T), query_at[None, :], key_at, scale, slope, start, not BELOW
                )
                p, dp = tl.exp2(logits - log_total[None, :]), dot(v, dy.T)
                kept = p
                if DROPS:
                    keep = keep_mask(
                        seed,
                        threshold,
                        tl.load(first_sample) + sample,
                        first_head + head,
                        query_at[:, None],
                        first,
                        TILE,
                    ).T
                    kept, dp = tl.where(keep, p, 0.0), tl.where(keep, dp * gain, 0.0)
                dv = dot(kept, dy, dv)
                dk = dot(p * (dp - baseline[None, :]), q, dk)

    grad_keys = head_of(grad_key, key_strides, sample, group, positions)
    grad_values = head_of(grad_value, value_strides, sample, group, positions)
    store_rows(grad_keys, first, dk * scale, CHANNELS)
    store_rows(grad_values, first, dv * gain, CHANNELS)


@triton.jit
def _end_of_readers(starts: tl.tensor, key_end: tl.tensor, positions: tl.tensor) -> tl.tensor:
    """One past the last query whose document starts before `key_end`."""
    ends = tl.zeros((1024,), tl.int32)
    for first in range(key_end, positions, 1024):
        query_at = first + tl.arange(0, 1024)
        start = tl.load(starts + query_at, query_at < positions, key_end)
        ends = tl.where(start < key_end, query_at + 1, ends)
    return tl.max(ends)
