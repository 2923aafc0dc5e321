"""Causal attention, by whichever backend suits."""

from typing import Literal

from torch import Tensor

from megatron.kernels.flash_attention import flash_attention, flash_supports
from megatron.kernels.softmax_attention import softmax_attention
from megatron.kernels.specs import Scores
from megatron.kernels.tiled_attention import tiled_attention


def attention(
    query: Tensor, key: Tensor, value: Tensor, scores: Scores, backend: Literal["auto", "softmax"]
) -> Tensor:
    """Attend over strided [sample, position, head, channel] tensors.

    Neighbouring query heads share a key and value head if there are fewer of those. If there
    are fewer queries than keys, they are those of the last positions.
    """
    if backend == "auto" and query.is_cpu:
        return tiled_attention(query, key, value, scores)
    if backend == "auto" and query.shape[1] == key.shape[1] and flash_supports(query, scores):
        return flash_attention(query, key, value, scores)
    return softmax_attention(query, key, value, scores)
