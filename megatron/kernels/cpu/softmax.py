"""Attention's masked softmax, with dropout."""

import torch
from torch import Tensor

from megatron.kernels.attention.tiled import first_visible_keys
from megatron.kernels.heap import allocate
from megatron.kernels.native import FLOAT32, expect, launch
from megatron.kernels.specs import AttentionOptions


def softmax_forward(
    products: Tensor, options: AttentionOptions, first_query: int
) -> tuple[Tensor, Tensor]:
    expect(products.shape, products)
    expect(products.shape[1:2], options.alibi_slopes, dtypes=FLOAT32)
    dropped = None if options.dropout is None else allocate(products)
    masks = _softmax_masks(products, options, first_query)
    launch("softmax_forward", products, dropped, options.alibi_slopes, *masks)
    return products, products if dropped is None else dropped


def softmax_backward(
    grad: Tensor, probabilities: Tensor, options: AttentionOptions, first_query: int
) -> tuple[Tensor, Tensor]:
    expect(grad.shape, grad, probabilities)
    dropped = None if options.dropout is None else allocate(grad)
    masks = _softmax_masks(grad, options, first_query)
    launch("softmax_backward", grad, dropped, probabilities, *masks)
    return grad, probabilities.to(grad.dtype) if dropped is None else dropped


def _softmax_masks(
    block: Tensor, options: AttentionOptions, first_query: int
) -> tuple[object, ...]:
    """The last arguments of both softmax kernels."""
    samples, _, queries, _ = block.shape
    if first_query < 0:
        raise ValueError(f"queries start at 0, got {first_query}")
    positions = range(first_query, first_query + queries)
    start = first_visible_keys(options, samples, positions, block.device)
    expect((samples, queries), start, dtypes=(torch.int32,))
    return start, block.shape, options.first_head, first_query, options.scale, options.dropout
