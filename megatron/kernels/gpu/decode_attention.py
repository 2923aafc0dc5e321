"""Attention for one new token a sample, over a KV cache (Flash-Decoding; Dao et al., 2023).

The time goes into reading the cache, so one program serves the query heads that share a key head.
There are too few of those to fill a card, so the keys are split among several programs. Each
leaves an unfinished softmax, and a second kernel joins them in a fixed order.

The new key never makes the trip through memory. The first split starts its softmax with it, and
stores it in a place that this launch does not read.

The cache lies in pages (Kwon et al., 2023). Each sample's pages and length are read on the device,
and the splits are cut there, to cover only the keys in the sliding window. So every token has the
same grid and arguments, as a CUDA graph needs, whichever texts the samples are.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron.kernels import reference
from megatron.kernels.gpu.attention_tiles import LOG2_E
from megatron.kernels.gpu.card import WITH_LARGE_SHARED_MEMORY, generation
from megatron.kernels.gpu.launch import launcher
from megatron.kernels.gpu.soft_cap import cap_argument, soft_capped
from megatron.kernels.gpu.tiles import ceil_div, power_of_two
from megatron.kernels.specs import PAGE, AttentionOptions

#: About four for each multiprocessor of the largest cards.
_PROGRAMS = 512
_MOST_SPLITS = 32
#: Query heads in one program: the rows of a tensor core's product.
_HEADS_AT_ONCE = 16
#: The size of a step's keys. A few such tiles must fit in the 64 KB of shared memory of sm_75.
_STEP_BYTES = 8192
_WIDEST_HEAD = 256
_PAGE = tl.constexpr(PAGE)


def decode_attention(
    qkv: Tensor,
    cache: Tensor,
    table: Tensor,
    lengths: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    options: AttentionOptions,
    interleaved: bool = False,
) -> Tensor:
    (_, _, groups, _, channels), (samples, pages) = cache.shape, table.shape
    if channels > _WIDEST_HEAD:
        tensors = qkv, cache, table, lengths, cos, sin
        return reference.decode_attention(*tensors, options, interleaved)
    heads, width = qkv.shape[2] // channels - 2 * groups, max(16, power_of_two(channels))
    teams = samples * groups * ceil_div(heads // groups, _HEADS_AT_ONCE)
    splits = min(ceil_div(_PROGRAMS, teams), _MOST_SPLITS)
    # Each has its weighted values, then its highest logit and the sum of its weights.
    parts = qkv.new_empty((samples, heads, splits, channels + 2), dtype=torch.float32)
    out = qkv.new_empty((samples, 1, heads * channels))
    step_bytes = _STEP_BYTES * (2 if generation(qkv.device) in WITH_LARGE_SHARED_MEMORY else 1)
    launcher(
        _attend_to_split,
        teams * splits,
        4 if qkv.itemsize == 2 else 8,
        GROUPS=groups,
        SHARING=heads // groups,
        CHANNELS=channels,
        PAIRS=0 if cos is None else cos.shape[1],
        HEADS=_HEADS_AT_ONCE,
        WIDTH=width,
        STEP=min(max(16, step_bytes // (width * qkv.itemsize)), 64),
    )(
        qkv,
        cache,
        parts,
        table,
        lengths,
        cos,
        sin,
        options.alibi_slopes,
        pages,
        min(options.window or pages * PAGE, pages * PAGE),
        splits,
        float(options.scale),
        cap_argument(options.soft_cap, options.scale),
        interleaved,
    )
    launcher(
        _join_splits, samples * heads, 4, CHANNELS=channels, WIDTH=width, MOST_SPLITS=_MOST_SPLITS
    )(parts, out, splits)
    return out


@triton.jit(do_not_specialize=["pages", "window", "splits"])
def _attend_to_split(
    qkv: tl.tensor,
    cache: tl.tensor,
    parts: tl.tensor,
    table: tl.tensor,
    lengths: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    slopes: tl.tensor,
    pages: int,
    window: int,
    splits: int,
    scale: float,
    cap: tl.tensor,
    INTERLEAVED: tl.constexpr,
    GROUPS: tl.constexpr,
    SHARING: tl.constexpr,
    CHANNELS: tl.constexpr,
    PAIRS: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    teams = tl.cdiv(SHARING, HEADS)
    team, split = tl.program_id(0) % teams, tl.program_id(0) // teams % splits
    group = (tl.program_id(0) // teams // splits).to(tl.int64)  # Counted over all samples.
    head, channel = team * HEADS + tl.arange(0, HEADS)[:, None], tl.arange(0, WIDTH)[None, :]
    is_head, is_channel = head < SHARING, channel < CHANNELS
    keys = cache + group % GROUPS * _PAGE * CHANNELS + channel
    values = keys + GROUPS * _PAGE * CHANNELS
    table += group // GROUPS * pages
    length = tl.load(lengths + group // GROUPS).to(tl.int32)

    qkv += group * (SHARING + 2) * CHANNELS
    query, key = qkv + head * CHANNELS, qkv + SHARING * CHANNELS
    q = _rotated(query, channel, is_head & is_channel, cos, sin, length, PAIRS, INTERLEAVED)
    new_key = _rotated(key, channel, is_channel, cos, sin, length, PAIRS, INTERLEAVED)
    new_value = tl.load(qkv + (SHARING + 1) * CHANNELS + channel, is_channel, 0.0)
    if split + team == 0:
        place = _place(tl.load(table + length // _PAGE), length, GROUPS, CHANNELS)
        tl.store(keys + place, new_key, is_channel)
        tl.store(values + place, new_value, is_channel)

    own = _scores(tl.sum(q.to(tl.float32) * new_key.to(tl.float32), 1), scale, cap)
    peak = tl.where(split == 0, own, -1e38)  # Finite, for a split that gets no key.
    total = tl.zeros((HEADS,), tl.float32) + (split == 0).to(tl.float32)
    mixed = total[:, None] * new_value.to(tl.float32)

    start = tl.maximum(0, length - window + 1)
    share = tl.cdiv(length - start, splits * STEP) * STEP
    end = tl.minimum(start + (split + 1) * share, length)
    slope = (
        None if slopes is None else tl.load(slopes + group % GROUPS * SHARING + head, is_head, 0.0)
    )
    for first in range(start + split * share, end, STEP):
        at = first + tl.arange(0, STEP)
        rows = _place(tl.load(table + at // _PAGE, at < end, 0), at, GROUPS, CHANNELS)[:, None]
        # A weight of zero would not hide a NaN in memory that was never written.
        is_written = (at[:, None] < end) & is_channel
        k, v = tl.load(keys + rows, is_written, 0.0), tl.load(values + rows, is_written, 0.0)
        logits = _scores(tl.dot(q, k.T, input_precision="ieee"), scale, cap)
        if slope is not None:
            logits -= slope * LOG2_E * (length - at[None, :]).to(tl.float32)
        logits = tl.where(at[None, :] < end, logits, -float("inf"))
        higher = tl.maximum(peak, tl.max(logits, 1))
        weights, fading = tl.exp2(logits - higher[:, None]), tl.exp2(peak - higher)
        peak, total = higher, total * fading + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(v.dtype), v, mixed * fading[:, None], input_precision="ieee")

    parts += ((group * SHARING + head) * splits + split) * (CHANNELS + 2)
    tl.store(parts + channel, mixed, is_head & is_channel)
    tl.store(parts + CHANNELS, peak[:, None], is_head)
    tl.store(parts + CHANNELS + 1, total[:, None], is_head)


@triton.jit
def _place(
    page: tl.tensor, position: tl.tensor, GROUPS: tl.constexpr, CHANNELS: tl.constexpr
) -> tl.tensor:
    """Where the cache has the first group's key of a position."""
    return (page * (2 * GROUPS * _PAGE) + position % _PAGE) * CHANNELS


@triton.jit
def _scores(products: tl.tensor, scale: tl.tensor, cap: tl.tensor) -> tl.tensor:
    """The capped and scaled products, for an exponential in base 2."""
    if cap is not None:
        products = soft_capped(products, cap)[0]
    return products * (scale * LOG2_E)


@triton.jit
def _rotated(
    heads: tl.tensor,
    channel: tl.tensor,
    inside: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    position: tl.tensor,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tensor:
    """Loads heads with their rotary embedding, rounded to their dtype as in training."""
    x = tl.load(heads + channel, inside, 0.0)
    if PAIRS:
        if INTERLEAVED:
            is_first, pair, other = channel % 2 == 0, channel // 2, channel ^ 1
        else:
            is_first, pair = channel < PAIRS, channel % PAIRS
            other = channel + tl.where(is_first, PAIRS, -PAIRS)
        turns, angle = channel < 2 * PAIRS, position * PAIRS + pair
        partner = tl.load(heads + other, inside & turns, 0.0)
        along = x.to(tl.float32) * tl.load(cos + angle, turns, 1.0)
        across = partner.to(tl.float32) * tl.load(sin + angle, turns, 0.0)
        x = tl.where(is_first, along - across, along + across).to(x.dtype)
    return x


@triton.jit(do_not_specialize=["splits"])
def _join_splits(
    parts: tl.tensor,
    out: tl.tensor,
    splits: int,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
) -> None:
    head = tl.program_id(0).to(tl.int64)  # Counted over all samples.
    split, channel = tl.arange(0, MOST_SPLITS), tl.arange(0, WIDTH)
    is_split, is_channel = split < splits, channel < CHANNELS
    parts += (head * splits + split) * (CHANNELS + 2)
    peaks = tl.load(parts + CHANNELS, is_split, -float("inf"))
    fading = tl.exp2(peaks - tl.max(peaks))
    total = tl.sum(fading * tl.load(parts + CHANNELS + 1, is_split, 0.0))
    mixed = tl.load(parts[:, None] + channel[None, :], is_split[:, None] & is_channel[None, :], 0.0)
    tl.store(
        out + head * CHANNELS + channel, tl.sum(mixed * fading[:, None], 0) / total, is_channel
    )
