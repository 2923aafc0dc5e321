"""Causal attention, by whichever backend suits."""

from typing import Literal

from torch import Tensor

from megatron.kernels.flash_attention import flash_attention, flash_supports
from megatron.kernels.softmax_attention import softmax_attention
from megatron.kernels.specs import Scores


def attention(
    query: Tensor, key: Tensor, value: Tensor, scores: Scores, backend: Literal["auto", "softmax"]
) -> Tensor:
    """Attend over strided [sample, position, head, channel] tensors.

    Neighbouring query heads share a key and value head if there are fewer of those.
    """
    if backend == "auto" and flash_supports(query, scores):
        return flash_attention(query, key, value, scores)
    return softmax_attention(query, key, value, scores)
