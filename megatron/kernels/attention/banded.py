"""The softmax's attention for a band of queries at a time, in memory linear in the sequence."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from megatron.kernels.attention.kernel import AttentionKernel
from megatron.kernels.attention.softmax import SoftmaxAttention
from megatron.kernels.specs import QKV, AttentionOptions


class BandedAttention(AttentionKernel):
    """What a GPU runs once all tiled kernels have failed. It works without Triton.

    Backward computes each band's probabilities again, so nothing but the inputs is kept.
    """

    name = "softmax in bands"

    def __init__(self, band: int = 256) -> None:
        self._band, self._softmax = band, SoftmaxAttention()

    def forward(self, inputs: QKV, options: AttentionOptions) -> Sequence[Tensor]:
        out = inputs[0].new_empty(inputs[0].shape)
        for rows, band in self._bands(inputs):
            out[:, rows] = self._softmax.forward(band, options)[0]
        return (out,)

    def backward(
        self,
        grad: Tensor,
        inputs: QKV,
        kept: Sequence[Tensor],
        options: AttentionOptions,
        into: QKV | None,
    ) -> QKV:
        grad_query = torch.empty_like(grad)
        sums = grad.new_zeros((2, *inputs[1].shape), dtype=torch.float32)
        for rows, band in self._bands(inputs):
            grad_query[:, rows], *parts = self._softmax.backward(
                grad[:, rows], band, self._softmax.forward(band, options), options, None
            )
            for total, part in zip(sums, parts, strict=True):
                total[:, : part.shape[1]].add_(part)
        grad_key, grad_value = sums.to(grad.dtype)
        return grad_query, grad_key, grad_value

    def _bands(self, inputs: QKV) -> Iterator[tuple[slice, QKV]]:
        """Each band with the keys up to its end. The largest is first, to reuse its memory."""
        query, key, value = inputs
        for first in reversed(range(0, query.shape[1], self._band)):
            rows = slice(first, first + self._band)
            keys = slice(key.shape[1] - query.shape[1] + rows.stop)
            yield rows, (query[:, rows], key[:, keys], value[:, keys])
