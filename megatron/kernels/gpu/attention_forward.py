"""Causal attention with an online softmax: the matrix of scores never leaves the chip."""

import triton
import triton.language as tl

from megatron.kernels.gpu.attention_dropout import drop_by_column, keys_by_column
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
def attention_forward(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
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
    """Attention for a tile of queries. `lse` [sample, head, query] is in base 2."""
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

    peak = tl.full((TILE,), -1e38, tl.float32)  # Finite, for steps in which a row sees no key.
    total = tl.zeros((TILE,), tl.float32)
    mixed = tl.zeros(q.shape, tl.float32)
    for DIAGONAL in tl.static_range(2):
        for at in range(first if DIAGONAL else earliest, first + DIAGONAL * TILE, STEP):
            products, key_at = dot(q, load_rows(keys, at, order, L).T, None, L), at + order[None, :]
            if cap is not None:
                products = soft_capped(products, cap)[0]
            products = masked(products, query_at[:, None], key_at, slope, start, DIAGONAL)
            higher = tl.maximum(peak, tl.max(products, 1) * (scale * LOG2_E))
            weights = tl.exp2(products * (scale * LOG2_E) - higher[:, None])
            fading = tl.exp2(peak - higher)
            peak, total = higher, total * fading + tl.sum(weights, 1)
            if DROPS:
                weights = drop_by_column(weights, site, query_at, at)
            mixed = dot(weights, load_rows(values, at, order, L), mixed * fading[:, None], L)

    mixed *= (gain / total)[:, None]
    store_rows(output_rows(out, sample, head, positions, past, L), first, row, mixed, L, past)
    lse += origin(sample * L.heads + head, positions, past)
    tl.store(lse + query_at, peak + tl.log2(total), inside)
