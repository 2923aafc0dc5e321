"""The norm of queries and keys, where they lie in the fused projection."""

import math

import torch
from torch import Tensor

from megatron.kernels.cpu.column_sums import partials_for
from megatron.kernels.heap import allocate
from megatron.kernels.native import FLOAT32, expect, launch
from megatron.kernels.specs import QKNorm


def qk_norm_moments(qkv: Tensor, norm: QKNorm) -> Tensor:
    moments = qkv.new_empty((*qkv.shape[:-1], 2, 2), dtype=torch.float64)
    shape = _fused_shape(qkv, norm, moments)
    launch("qk_norm_moments", moments, qkv, shape, norm.centre, norm.ranks)
    return moments


def qk_norm_forward(
    qkv: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    q_bias: Tensor | None,
    k_bias: Tensor | None,
    moments: Tensor | None,
    norm: QKNorm,
) -> Tensor:
    y, weights = allocate(qkv), (q_weight, k_weight, q_bias, k_bias)
    shape = _fused_shape(qkv, norm, moments, *weights)
    options = norm.eps, norm.centre, norm.plus_one, norm.wide
    launch("qk_norm_forward", y, qkv, *weights, moments, shape, *options)
    return y


def qk_norm_projections(
    grad: Tensor, qkv: Tensor, q_weight: Tensor, k_weight: Tensor, moments: Tensor, norm: QKNorm
) -> Tensor:
    expect(qkv.shape, grad)
    shape = _fused_shape(qkv, norm, moments, q_weight, k_weight)
    projections = torch.empty_like(moments, dtype=torch.float32)
    inputs = grad, qkv, q_weight, k_weight, moments
    launch("qk_norm_projections", projections, *inputs, shape, norm.eps, norm.plus_one, norm.ranks)
    return projections


def qk_norm_backward(
    grad: Tensor,
    qkv: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    moments: Tensor | None,
    norm: QKNorm,
    projections: Tensor | None,
    *sums: Tensor | None,
) -> Tensor:
    expect(qkv.shape, grad)
    expect((*qkv.shape[:-1], 2, 2), projections, dtypes=FLOAT32)
    shape = _fused_shape(qkv, norm, moments, q_weight, k_weight, *sums)
    grad_qkv, inputs = allocate(qkv), (grad, qkv, q_weight, k_weight, moments, projections)
    options = norm.eps, norm.centre, norm.plus_one, norm.wide
    partials = partials_for(qkv, shape[0], 2 * sum(norm.widths))
    launch("qk_norm_backward", grad_qkv, *sums, *inputs, shape, *options, *partials)
    return grad_qkv


def _fused_shape(
    qkv: Tensor, norm: QKNorm, moments: Tensor | None, *vectors: Tensor | None
) -> tuple[int, int, int, int]:
    """Tokens, groups, sharing and channels. `vectors` are the queries' and the keys' in turn."""
    tokens = qkv.shape[:-1]
    expect((*tokens, norm.groups * (norm.sharing + 2) * norm.channels), qkv)
    expect((*tokens, 2, 2), moments, dtypes=(torch.float64,))
    for part, width in enumerate(norm.widths):
        expect((width,), *vectors[part::2])
    return math.prod(tokens), norm.groups, norm.sharing, norm.channels
