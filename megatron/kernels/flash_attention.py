"""Attention in torch's fused GPU kernels."""

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron.kernels.philox import random_key
from megatron.kernels.specs import Scores


def flash_supports(query: Tensor, scores: Scores) -> bool:
    return query.is_cuda and scores.alibi_slopes is None and scores.document_start is None


def flash_attention(query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> Tensor:
    dropout = scores.dropout
    # These kernels draw from torch's generator. Recomputation must get the same masks from it.
    with torch.random.fork_rng([query.device], enabled=dropout is not None):
        if dropout is not None:
            seed = random_key(dropout.key, f"{dropout.first_sample}/{scores.first_head}")
            torch.cuda.manual_seed(seed)
        return F.scaled_dot_product_attention(
            query.transpose(1, 2),
            key.transpose(1, 2),
            value.transpose(1, 2),
            dropout_p=0.0 if dropout is None else dropout.probability,
            is_causal=True,
            scale=scores.scale,
            enable_gqa=key.shape[2] != query.shape[2],
        ).transpose(1, 2)
