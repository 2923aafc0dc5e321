"""The gradients of tiled attention.

One kernel holds queries and one holds keys, and both make the probabilities anew. That costs two
more matrix products than adding into the queries' gradient with atomics, and repeats bit for bit.
The scale and dropout's gain are applied once, to the finished sums.
"""

from typing import Any

import triton
import triton.language as tl

from megatron.kernels.gpu.attention_dropout import (
    drop_by_column,
    drop_by_row,
    keys_by_column,
    keys_by_row,
)
from megatron.kernels.gpu.attention_tiles import (
    LOG2_E,
    VARYING,
    dot,
    has_query,
    key_rows,
    load_rows,
    locate,
    masked,
    origin,
    output_rows,
    query_rows,
    store_rows,
    within_window,
)
from megatron.kernels.gpu.soft_cap import soft_capped


@triton.jit(do_not_specialize=VARYING)
def query_gradient(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    grad: tl.tensor,
    lse: tl.tensor,
    baselines: tl.tensor,
    out: tl.tensor,
    grad_query: tl.tensor,
    slopes: tl.tensor,
    starts: tl.tensor,
    window: tl.tensor,
    positions: int,
    past: tl.tensor,
    scale: float,
    cap: tl.tensor,
    first_head: int,
    seed: tl.int64,
    threshold: tl.int64,
    first_sample: tl.tensor,
    gain: float,
    DROPS: tl.constexpr,
    L: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """The gradient of a tile of queries.

    It also fills `baselines`: the mean of a row's probability gradients under its softmax.
    """
    sample, head, first = locate(positions, past, L.heads, TILE, REVERSE=True)
    keys = key_rows(key, sample, head // L.sharing, positions, L)
    values = key_rows(value, sample, head // L.sharing, positions, L)
    row, order = tl.arange(0, TILE), keys_by_column(STEP, DROPS)
    q = load_rows(query_rows(query, sample, head, positions, past, L), first, row, L, past)
    query_at = first + row
    inside = has_query(query_at, positions, past)
    slope = None if slopes is None else tl.load(slopes + head) / scale
    start, earliest = None, 0
    if starts is not None:
        start = tl.load(starts + sample * positions + query_at, inside, first)[:, None]
        earliest = tl.min(start) // STEP * STEP
    if window is not None:
        start = within_window(start, query_at[:, None], window)
        earliest = tl.maximum(earliest, tl.maximum(first - window + 1, 0) // STEP * STEP)
    site = (seed, threshold, tl.load(first_sample) + sample, first_head + head) if DROPS else None

    dy = load_rows(output_rows(grad, sample, head, positions, past, L), first, row, L, past)
    y = load_rows(output_rows(out, sample, head, positions, past, L), first, row, L, past)
    baseline = tl.sum(dy.to(tl.float32) * y.to(tl.float32), 1) / gain
    place = origin(sample * L.heads + head, positions, past) + query_at
    tl.store(baselines + place, baseline, inside)
    row_lse = tl.load(lse + place, inside, float("inf"))

    dq = tl.zeros(q.shape, tl.float32)
    for DIAGONAL in tl.static_range(2):
        for at in range(first if DIAGONAL else earliest, first + DIAGONAL * TILE, STEP):
            k, key_at = load_rows(keys, at, order, L), at + order[None, :]
            products = dot(q, k.T, None, L)
            dp = dot(dy, load_rows(values, at, order, L).T, None, L)
            if cap is not None:
                products, cap_slope = soft_capped(products, cap)
            products = masked(products, query_at[:, None], key_at, slope, start, DIAGONAL)
            p = tl.exp2(products * (scale * LOG2_E) - row_lse[:, None])
            kept = drop_by_column(p, site, query_at, at) if DROPS else p
            ds = kept * dp - p * baseline[:, None]
            dq = dot(ds if cap is None else ds * cap_slope, k, dq, L)

    dq *= scale * gain
    store_rows(query_rows(grad_query, sample, head, positions, past, L), first, row, dq, L, past)


@triton.jit(do_not_specialize=VARYING)
def key_value_gradients(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    grad: tl.tensor,
    lse: tl.tensor,
    baselines: tl.tensor,
    grad_key: tl.tensor,
    grad_value: tl.tensor,
    slopes: tl.tensor,
    starts: tl.tensor,
    window: tl.tensor,
    positions: int,
    past: tl.tensor,
    scale: float,
    cap: tl.tensor,
    first_head: int,
    seed: tl.int64,
    threshold: tl.int64,
    first_sample: tl.tensor,
    gain: float,
    DROPS: tl.constexpr,
    L: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """The gradients of a tile of keys and values, summed over the query heads that share them."""
    sample, group, first = locate(positions, None, L.groups, TILE, REVERSE=False)
    order = keys_by_row(TILE, DROPS)
    k = load_rows(key_rows(key, sample, group, positions, L), first, order, L)
    v = load_rows(key_rows(value, sample, group, positions, L), first, order, L)
    end = positions if window is None else tl.minimum(positions, first + TILE + window - 1)
    if starts is not None:
        starts += sample * positions
        end = _end_of_readers(starts, first + TILE, end)
    below = first + max(TILE, STEP)
    if past is not None:
        below = tl.maximum(below, past // STEP * STEP)

    held = k, v, first, first + order[:, None]
    dk, dv = tl.zeros(k.shape, tl.float32), tl.zeros(v.shape, tl.float32)
    for member in range(L.sharing):
        head = group * L.sharing + member
        place = origin(sample * L.heads + head, positions, past)
        queries = query_rows(query, sample, head, positions, past, L)
        grads = output_rows(grad, sample, head, positions, past, L)
        rows = queries, grads, lse + place, baselines + place, positions
        slope = None if slopes is None else tl.load(slopes + head) / scale
        site = (
            (seed, threshold, tl.load(first_sample) + sample, first_head + head) if DROPS else None
        )
        # If this loop might be skipped, ptxas would make Hopper's products wait for each other.
        for offset in range(0, TILE, STEP):
            at = first + offset
            dk, dv = _add_queries(
                dk, dv, held, rows, at, scale, cap, slope, starts, window, past, site, True, L, STEP
            )
        for at in range(below, end, STEP):
            dk, dv = _add_queries(
                dk,
                dv,
                held,
                rows,
                at,
                scale,
                cap,
                slope,
                starts,
                window,
                past,
                site,
                False,
                L,
                STEP,
            )

    dk, dv = dk * (scale * gain), dv * gain
    store_rows(key_rows(grad_key, sample, group, positions, L), first, order, dk, L)
    store_rows(key_rows(grad_value, sample, group, positions, L), first, order, dv, L)


@triton.jit
def _add_queries(
    dk: tl.tensor,
    dv: tl.tensor,
    held: tl.tuple,
    rows: tl.tuple,
    first: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    slope: tl.tensor,
    starts: tl.tensor,
    window: tl.tensor,
    past: tl.tensor,
    site: tl.tuple,
    DIAGONAL: tl.constexpr,
    L: tl.constexpr,
    STEP: tl.constexpr,
) -> Any:
    """Add a step of queries. Scores are [key, query], so they enter each product in registers."""
    k, v, first_key, key_at = held
    queries, grads, lse, baselines, positions = rows
    row = tl.arange(0, STEP)
    q, dy = load_rows(queries, first, row, L, past), load_rows(grads, first, row, L, past)
    query_at = first + row
    inside = has_query(query_at, positions, past)
    row_lse = tl.load(lse + query_at, inside, 0.0)  # Without a query dy is zero, and adds nothing.
    baseline = tl.load(baselines + query_at, inside, 0.0)
    start = None if starts is None else tl.load(starts + query_at, inside, 0)[None, :]
    if window is not None:
        start = within_window(start, query_at[None, :], window)
    products, dp = dot(k, q.T, None, L), dot(v, dy.T, None, L)
    if cap is not None:
        products, cap_slope = soft_capped(products, cap)
    products = masked(products, query_at[None, :], key_at, slope, start, DIAGONAL)
    p = tl.exp2(products * (scale * LOG2_E) - row_lse[None, :])
    kept = p if site is None else drop_by_row(p, site, first, first_key)
    ds = kept * dp - p * baseline[None, :]
    return dot(ds if cap is None else ds * cap_slope, q, dk, L), dot(kept, dy, dv, L)


@triton.jit
def _end_of_readers(starts: tl.tensor, key_end: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """One past the last query before `limit` whose document starts before `key_end`."""
    ends = tl.zeros((1024,), tl.int32)
    for first in range(key_end, limit, 1024):
        query_at = first + tl.arange(0, 1024)
        start = tl.load(starts + query_at, query_at < limit, key_end)
        ends = tl.where(start < key_end, query_at + 1, ends)
    return tl.max(ends)
