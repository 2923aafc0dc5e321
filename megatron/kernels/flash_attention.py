"""Attention on a GPU without the matrix of scores: in cuDNN, FlashAttention or our own kernels."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel

from megatron.kernels.dispatch import uses_triton
from megatron.kernels.specs import Scores
from megatron.kernels.triton_attention import WIDEST_HEAD, triton_attention

_FASTEST_FIRST = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION]


def flash_supports(query: Tensor, scores: Scores) -> bool:
    if not query.is_cuda or query.shape[3] > WIDEST_HEAD:
        return False
    return uses_triton(query.device) or _suits_torch(query, scores)


def flash_attention(query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> Tensor:
    if not _suits_torch(query, scores):
        return triton_attention(query, key, value, scores)
    return _torch_attention(query, key, value, scores.scale, 0.0)


def _suits_torch(query: Tensor, scores: Scores) -> bool:
    """Torch's fast kernels know only the causal mask and 16 bits, and add with atomics."""
    if scores.alibi_slopes is not None or scores.document_start is not None:
        return False
    # Their dropout rounds the rate, and draws other masks on every layout.
    if scores.dropout or torch.are_deterministic_algorithms_enabled():
        return False
    x = query.transpose(1, 2)
    return cuda.can_use_flash_attention(cuda.SDPAParams(x, x, x, None, 0.0, True, False))


def _torch_attention(
    query: Tensor, key: Tensor, value: Tensor, scale: float, dropout: float
) -> Tensor:
    with sdpa_kernel(_FASTEST_FIRST, set_priority=True):
        return F.scaled_dot_product_attention(
            query.transpose(1, 2),
            key.transpose(1, 2),
            value.transpose(1, 2),
            dropout_p=dropout,
            is_causal=True,
            scale=scale,
            enable_gqa=key.shape[2] != query.shape[2],
        ).transpose(1, 2)
