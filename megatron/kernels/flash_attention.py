"""Attention in torch's fused GPU kernels: cuDNN, FlashAttention or, in fp32, memory-efficient."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron.kernels.philox import random_key
from megatron.kernels.specs import Scores


def flash_supports(query: Tensor, scores: Scores) -> bool:
    return query.is_cuda and scores.alibi_slopes is None and scores.document_start is None


def flash_attention(query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> Tensor:
    if scores.dropout is None:
        return _attend(query, key, value, scores.scale, 0.0)
    # These kernels draw from torch's generator. Recomputation must get the same masks from it.
    seed = random_key(scores.dropout.key, f"{scores.dropout.first_sample}/{scores.first_head}")
    with _seeded(torch.cuda.default_generators[query.device.index], seed):
        return _attend(query, key, value, scores.scale, scores.dropout.probability)


def _attend(query: Tensor, key: Tensor, value: Tensor, scale: float, dropout: float) -> Tensor:
    sharing = query.shape[2] // key.shape[2]
    if sharing > 1 and query.dtype == torch.float32:
        # The one fused fp32 kernel cannot share heads, and torch would store every score instead.
        key, value = key.repeat_interleave(sharing, 2), value.repeat_interleave(sharing, 2)
    return F.scaled_dot_product_attention(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        dropout_p=dropout,
        is_causal=True,
        scale=scale,
        enable_gqa=key.shape[2] != query.shape[2],
    ).transpose(1, 2)


@contextmanager
def _seeded(generator: torch.Generator, seed: int) -> Iterator[None]:
    state = generator.get_state()
    generator.manual_seed(seed)
    try:
        yield
    finally:
        generator.set_state(state)
