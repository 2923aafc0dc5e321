"""Attention's masked softmax, with dropout."""

import math

import torch
from torch import Tensor

from megatron.kernels.philox import Dropout, keep_mask
from megatron.kernels.specs import AttentionOptions


def softmax_forward(
    products: Tensor, options: AttentionOptions, first_query: int
) -> tuple[Tensor, Tensor]:
    """Attention probabilities before and after dropout. May overwrite `products`.

    `products` is [sample, head, query, key], for queries from `first_query` and keys from 0.
    The caller applies the soft cap to them, and its derivative after `softmax_backward`.
    """
    queries, keys = products.shape[-2:]
    query = torch.arange(first_query, first_query + queries, device=products.device).unsqueeze(1)
    key = torch.arange(keys, device=products.device)
    logits = products.float() * options.scale
    if options.alibi_slopes is not None:
        logits -= options.alibi_slopes.view(-1, 1, 1) * (query - key)
    hidden = key > query
    if options.window is not None:
        hidden |= key <= query - options.window
    if options.document_start is not None:
        start = options.document_start[:, None, first_query : first_query + queries, None]
        hidden = hidden | (key < start)
    probabilities = logits.masked_fill(hidden, -math.inf).softmax(-1)
    dropped = _drop(probabilities, options.dropout, options.first_head, first_query)
    return probabilities.to(products.dtype), dropped.to(products.dtype)


def softmax_backward(
    grad: Tensor, probabilities: Tensor, options: AttentionOptions, first_query: int
) -> tuple[Tensor, Tensor]:
    """The gradient of the products, and the dropped probabilities anew. May overwrite `grad`."""
    where = options.dropout, options.first_head, first_query
    weighted = _drop(grad.float(), *where) * probabilities
    grad_products = (weighted - probabilities * weighted.sum(-1, keepdim=True)) * options.scale
    return grad_products.to(grad.dtype), _drop(probabilities.float(), *where).to(grad.dtype)


def _drop(x: Tensor, dropout: Dropout | None, first_head: int = 0, first_row: int = 0) -> Tensor:
    if dropout is None:
        return x
    return torch.where(keep_mask(dropout, x, first_head, first_row), x * dropout.gain, 0)
