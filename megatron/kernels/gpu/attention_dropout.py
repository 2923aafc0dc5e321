"""Dropout of a tile of attention weights, drawn by the threads that hold them.

Philox takes more instructions than the rest of attention, and one call of it serves four adjacent
keys. A tensor core leaves a thread other elements: of 16 rows, r and r + 8, and of 8 columns, two
adjacent ones. But the order of a tile's keys is free, since they are only summed over. So they are
read in an order that suits Philox, and the mask need not pass through shared memory. Where a card
deals elements otherwise, the result is the same and only slower.

A `site` is the seed, the threshold, and the global numbers of the sample and the head.
"""

from typing import Any

import triton
import triton.language as tl

from megatron.kernels.gpu.philox import keep_mask, random_words


@triton.jit
def keys_by_column(KEYS: tl.constexpr, DROPS: tl.constexpr) -> tl.tensor:
    """The keys' order. With dropout: 0 1 4 5 8 9 12 13 2 3 6 7 10 11 14 15, and so on."""
    at = tl.arange(0, KEYS)
    return (at & ~14) | (at & 6) << 1 | (at & 8) >> 2 if DROPS else at


@triton.jit
def drop_by_column(
    weights: tl.tensor, site: tl.tuple, query_at: tl.tensor, first_key: tl.tensor
) -> tl.tensor:
    """Dropout of [query, key in `keys_by_column`'s order]. A thread has a call's four keys."""
    QUERIES: tl.constexpr = weights.shape[0]
    KEYS: tl.constexpr = weights.shape[1]
    fours = weights.reshape(QUERIES, KEYS // 16, 2, 4, 2).permute(0, 1, 3, 2, 4)
    quarters = _quarters(fours.reshape(QUERIES, KEYS // 4, 2, 2))
    block = first_key // 4 + tl.arange(0, KEYS // 4)[None, :]
    words = _words_beside(quarters[0], site, block, query_at[:, None])
    fours = _kept(quarters, words, site).reshape(QUERIES, KEYS // 16, 4, 2, 2)
    return fours.permute(0, 1, 3, 2, 4).reshape(QUERIES, KEYS)


@triton.jit
def keys_by_row(KEYS: tl.constexpr, DROPS: tl.constexpr) -> tl.tensor:
    """The keys' order. With dropout: 0 2 4 6 8 10 12 14 1 3 5 7 9 11 13 15, and so on."""
    at = tl.arange(0, KEYS)
    return (at & ~15) | (at & 7) << 1 | (at & 8) >> 3 if DROPS and KEYS >= 16 else at


@triton.jit
def drop_by_row(
    weights: tl.tensor, site: tl.tuple, first_query: tl.tensor, first_key: tl.tensor
) -> tl.tensor:
    """Dropout of [key in the order of `keys_by_row`, query]."""
    if weights.shape[0] >= 16:
        kept = _drop_in_pairs(weights, site, first_query, first_key)
    else:  # Too few for a tensor core, so they are in their own order.
        query_at = first_query + tl.arange(0, weights.shape[1])[:, None]
        keep = keep_mask(site[0], site[1], site[2], site[3], query_at, first_key, weights.shape[0])
        kept = tl.where(keep.T, weights, 0.0)
    return kept


@triton.jit
def _drop_in_pairs(
    weights: tl.tensor, site: tl.tuple, first_query: tl.tensor, first_key: tl.tensor
) -> tl.tensor:
    """Two threads have four keys of two queries. Each draws for one query, and they swap halves."""
    KEYS: tl.constexpr = weights.shape[0]
    QUERIES: tl.constexpr = weights.shape[1]
    fours = weights.reshape(KEYS // 16, 2, 4, 2, QUERIES // 2, 2).permute(0, 2, 3, 4, 5, 1)
    quarters = _quarters(fours.reshape(KEYS // 4, 2, QUERIES // 2, 2, 2))
    block = first_key // 4 + tl.arange(0, KEYS // 4)[:, None, None]
    thread = tl.arange(0, 2)[None, :, None]
    query_at = first_query + 2 * tl.arange(0, QUERIES // 2)[None, None, :] + thread
    w0, w1, w2, w3 = _words_beside(quarters[0], site, block, query_at)
    is_first = thread == 0
    even, odd = _swapped(tl.where(is_first, w2, w0)), _swapped(tl.where(is_first, w3, w1))
    w0, w1 = tl.where(is_first, w0, even), tl.where(is_first, w1, odd)
    w2, w3 = tl.where(is_first, even, w2), tl.where(is_first, odd, w3)
    fours = _kept(quarters, (w0, w1, w2, w3), site).reshape(KEYS // 16, 4, 2, QUERIES // 2, 2, 2)
    return fours.permute(0, 5, 1, 2, 3, 4).reshape(KEYS, QUERIES)


@triton.jit
def _quarters(fours: tl.tensor) -> Any:
    """The four elements of [..., 2, 2], row by row."""
    even, odd = fours.split()
    x0, x2 = even.split()
    x1, x3 = odd.split()
    return x0, x1, x2, x3


@triton.jit
def _words_beside(x: tl.tensor, site: tl.tuple, block: tl.tensor, query_at: tl.tensor) -> Any:
    # Triton does not see that this is zero, and so lays the counters out as it has x.
    zero = tl.umulhi(x.to(tl.uint32, bitcast=True), 0)
    return random_words(site[0], zero + block, zero + query_at, site[3], site[2])


@triton.jit
def _kept(x: tl.tuple, words: tl.tuple, site: tl.tuple) -> tl.tensor:
    """Quarters as [..., 2, 2] again, with zeros where they are dropped."""
    # With a literal zero, the choice would move behind the rounding to 16 bits and cost double.
    least, zero = site[1].to(tl.uint32), (site[1] >> 32).to(tl.float32)
    even = tl.join(tl.where(words[0] >= least, x[0], zero), tl.where(words[2] >= least, x[2], zero))
    odd = tl.join(tl.where(words[1] >= least, x[1], zero), tl.where(words[3] >= least, x[3], zero))
    return tl.join(even, odd)


@triton.jit
def _swapped(words: tl.tensor) -> tl.tensor:
    """The words, swapped along an axis 1 of length two. It compiles to one shuffle."""
    return tl.sub(tl.sum(words, 1, keep_dims=True), words, sanitize_overflow=False)
