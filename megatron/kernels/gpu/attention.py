"""Attention in our own tiled kernels: every mask and dtype, in memory linear in the sequence.

Its dropout is the same on any layout, and its gradients repeat bit for bit.
"""

from collections.abc import Sequence

from torch import Tensor

from megatron.kernels.attention.kernel import AttentionKernel
from megatron.kernels.gpu.attention_backward import attention_backward
from megatron.kernels.gpu.attention_forward import attention_forward
from megatron.kernels.specs import QKV, Scores


class TritonAttention(AttentionKernel):
    name = "Triton"
    writes_in_place = True

    def forward(self, inputs: QKV, scores: Scores) -> Sequence[Tensor]:
        return attention_forward(*inputs, scores)

    def backward(
        self, grad: Tensor, inputs: QKV, kept: Sequence[Tensor], scores: Scores, into: QKV | None
    ) -> QKV:
        query, key, value = into or (x.new_empty_strided(x.shape, x.stride()) for x in inputs)
        out, lse = kept
        attention_backward(grad, *inputs, out, lse, scores, query, key, value)
        return query, key, value
