"""Attention on a CPU, tile by tile in C++: hidden tiles are skipped and no scores are kept.

It draws the dropout masks of `softmax_attention`.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron.kernels.heap import allocate
from megatron.kernels.native import Memory, describe, expect, launch
from megatron.kernels.philox import Dropout
from megatron.kernels.specs import Scores


def tiled_attention(query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> Tensor:
    if scores.document_start is not None:
        positions = slice(key.shape[1] - query.shape[1], key.shape[1])
        scores = scores._replace(document_start=scores.document_start[:, positions].contiguous())
    return _TiledAttention.apply(*map(_channels_together, (query, key, value)), scores)


class _TiledAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> Tensor:
        attention = _checked(query, key, value, scores)
        out = allocate(query)
        log_totals = query.new_empty(
            (attention.samples, attention.heads, attention.queries), dtype=torch.float32
        )
        launch("attention_forward", out, log_totals, query, key, value, attention)
        ctx.save_for_backward(out, log_totals, query, key, value)
        ctx.scores = scores
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        out, log_totals, *inputs = ctx.saved_tensors
        query, key, value = inputs
        attention = _checked(query, key, value, ctx.scores)
        grads = [allocate(x) for x in inputs]
        grad = _channels_together(grad)
        launch("attention_backward", *grads, grad, out, log_totals, *inputs, attention)
        return *grads, None


class _Attention(NamedTuple):
    samples: int
    queries: int
    keys: int
    heads: int
    groups: int
    channels: int
    first_head: int
    scale: float
    dropout: Dropout | None
    document_start: Memory | None
    alibi_slopes: Memory | None


def _checked(query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> _Attention:
    samples, queries, heads, channels = query.shape
    _, keys, groups, _ = key.shape
    if queries > keys:
        raise ValueError(f"{queries} queries cannot be the last of {keys} positions")
    if groups == 0 or heads % groups:
        raise ValueError(f"{heads} query heads cannot share {groups} key heads evenly")
    expect(query.shape, query, strided=True)
    expect((samples, keys, groups, channels), key, value, strided=True)
    expect((samples, queries), scores.document_start, dtypes=(torch.int32,))
    expect((heads,), scores.alibi_slopes, dtypes=(torch.float32,))
    sizes = samples, queries, keys, heads, groups, channels
    masks = describe(scores.document_start), describe(scores.alibi_slopes)
    return _Attention(*sizes, scores.first_head, scores.scale, scores.dropout, *masks)


def _channels_together(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()
