"""Attention as two matrix products round a fused softmax. Its dropout is the same on any layout."""

from typing import Any

import torch
from torch import Tensor

from megatron.kernels.dispatch import body
from megatron.kernels.matmul import matmul
from megatron.kernels.specs import Scores


def softmax_attention(query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> Tensor:
    if (sharing := query.shape[2] // key.shape[2]) > 1:
        key, value = key.repeat_interleave(sharing, 2), value.repeat_interleave(sharing, 2)
    heads_first = (x.transpose(1, 2) for x in (query, key, value))
    return _SoftmaxAttention.apply(*heads_first, scores).transpose(1, 2)


class _SoftmaxAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> Tensor:
        first_query = key.shape[2] - query.shape[2]
        probabilities, dropped = body(query).softmax_forward(
            matmul(query, key.mT), scores, first_query
        )
        ctx.save_for_backward(query, key, value, probabilities)
        ctx.scores, ctx.first_query = scores, first_query
        return matmul(dropped, value)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        query, key, value, probabilities = ctx.saved_tensors
        products, dropped = body(query).softmax_backward(
            matmul(grad, value.mT), probabilities, ctx.scores, ctx.first_query
        )
        return matmul(products, key), matmul(products.mT, query), matmul(dropped.mT, grad), None
