"""Attention on a CPU, tile by tile in C++: hidden tiles are skipped and no scores are kept."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megatron.kernels.attention.kernel import AttentionKernel
from megatron.kernels.heap import allocate
from megatron.kernels.native import Memory, describe, expect, launch
from megatron.kernels.philox import Dropout
from megatron.kernels.specs import QKV, AttentionOptions


class TiledAttention(AttentionKernel):
    """The CPU's kernel. It takes every mask, and fewer queries than keys as the last positions."""

    name = "C++"
    writes_in_place = True

    def forward(self, inputs: QKV, options: AttentionOptions) -> Sequence[Tensor]:
        starts = _starts_of_queries(inputs, options)
        _check(inputs, starts, options.alibi_slopes)
        attention, query = _described(inputs, options, starts), inputs[0]
        out = allocate(query)
        lse = query.new_empty(
            (attention.samples, attention.heads, attention.queries), dtype=torch.float32
        )
        launch("attention_forward", out, lse, *inputs, attention)
        return out, lse

    def backward(
        self,
        grad: Tensor,
        inputs: QKV,
        kept: Sequence[Tensor],
        options: AttentionOptions,
        into: QKV | None,
    ) -> QKV:
        query, key, value = inputs
        grads = into or (allocate(query), allocate(key), allocate(value))
        starts = _starts_of_queries(inputs, options)
        attention = _described(inputs, options, starts)
        launch("attention_backward", *grads, grad, *kept, *inputs, attention)
        return grads


def first_visible_keys(
    options: AttentionOptions, samples: int, queries: range, device: torch.device
) -> Tensor | None:
    """Each query's first visible key: the later of its document's start and its window's.

    They are int32 [sample, query], or None if all are 0. C++ skips the tiles before them.
    """
    starts, window = options.document_start, options.window
    if starts is not None:
        starts = starts[:, queries.start : queries.stop]
    if window is not None and window < queries.stop:
        if window < 1:
            raise ValueError(f"a window holds at least the query's own key, got {window}")
        ends = torch.arange(queries.start + 1, queries.stop + 1, dtype=torch.int32, device=device)
        edges = (ends - window).clamp_(min=0).expand(samples, -1)
        starts = edges if starts is None else starts.maximum(edges)
    return None if starts is None else starts.contiguous()


class _Attention(NamedTuple):
    samples: int
    queries: int
    keys: int
    heads: int
    groups: int
    channels: int
    first_head: int
    scale: float
    soft_cap: float
    dropout: Dropout | None
    document_start: Memory | None
    alibi_slopes: Memory | None


def _described(inputs: QKV, options: AttentionOptions, starts: Tensor | None) -> _Attention:
    samples, queries, heads, channels = inputs[0].shape
    _, keys, groups, _ = inputs[1].shape
    sizes = samples, queries, keys, heads, groups, channels
    masks = describe(starts), describe(options.alibi_slopes)
    scores = options.scale, options.soft_cap or 0
    return _Attention(*sizes, options.first_head, *scores, options.dropout, *masks)


def _starts_of_queries(inputs: QKV, options: AttentionOptions) -> Tensor | None:
    if options.document_start is None and options.window is None:
        return None
    samples, queries, keys = *inputs[0].shape[:2], inputs[1].shape[1]
    return first_visible_keys(options, samples, range(keys - queries, keys), inputs[0].device)


def _check(inputs: QKV, starts: Tensor | None, slopes: Tensor | None) -> None:
    query, key, value = inputs
    samples, queries, heads, channels = shape = query.shape
    _, keys, groups, _ = key.shape
    if queries > keys:
        raise ValueError(f"{queries} queries cannot be the last of {keys} positions")
    if groups == 0 or heads % groups:
        raise ValueError(f"{heads} query heads cannot share {groups} key heads evenly")
    expect(shape, query, strided=True)
    expect((samples, keys, groups, channels), key, value, strided=True)
    if channels > 1 and not query.stride(3) == key.stride(3) == value.stride(3) == 1:
        raise ValueError("expected heads whose channels are adjacent")
    expect((samples, queries), starts, dtypes=(torch.int32,))
    expect((heads,), slopes, dtypes=(torch.float32,))
