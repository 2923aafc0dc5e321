"""The attention kernels that come with torch: cuDNN's and FlashAttention.

They are called by their ATen operators. `scaled_dot_product_attention` and `varlen_attn` would
choose between them again at every call, and add autograd nodes of their own.
"""

from collections.abc import Sequence
from itertools import starmap

import numpy as np
import torch
from torch import Tensor
from torch.backends import cuda

from megatron.kernels.attention.kernel import AttentionKernel
from megatron.kernels.specs import QKV, AttentionOptions, Documents

_aten = torch.ops.aten

#: FlashAttention's backward pass pads each document by this many positions, in float32.
_TILE = 128
#: In positions: what that padding may come to, for each token and in any case.
_PADDING_A_TOKEN, _PADDING_ANYWAY = 2, 8192


def library_kernels(
    device: torch.device,
    dtype: torch.dtype,
    heads: int,
    groups: int,
    channels: int,
    fixed_shape: tuple[int, int] | None,
) -> list[AttentionKernel]:
    """The kernels that torch offers on this card for training such heads."""
    if channels % 8:
        return []
    samples, positions = fixed_shape or (1, 128)
    with torch.enable_grad():  # Some cards have the forward pass for more head sizes.
        one_head = torch.empty(channels, dtype=dtype, device=device, requires_grad=True)
        query, key = (one_head.expand(samples, n, positions, channels) for n in (heads, groups))
        call = cuda.SDPAParams(query, key, key, None, 0.0, True, heads != groups)
        kernels: list[AttentionKernel] = []
        if fixed_shape and cuda.can_use_cudnn_attention(call):
            kernels.append(CudnnAttention(fixed_shape))
        if cuda.can_use_flash_attention(call):
            kernels.append(FlashAttention())
    return kernels


def documents_of(is_first: Tensor, device: torch.device) -> Documents | None:
    """A micro-batch's documents in FlashAttention's form, sent to the device without waiting.

    `is_first` is a bool [sample, position] on the host, true where a document starts. The result
    is None on a CPU, and for so many tiny documents that their padding would fill the memory.
    """
    if device.type != "cuda":
        return None
    bounds = cumulative_lengths(is_first)
    if (len(bounds) - 1) * _TILE > _PADDING_A_TOKEN * is_first.numel() + _PADDING_ANYWAY:
        return None
    longest = int(np.diff(bounds.numpy()).max())
    return Documents(bounds.pin_memory().to(device, non_blocking=True), longest)


def cumulative_lengths(is_first: Tensor) -> Tensor:
    """The documents' bounds, `cu_seqlens`. Each sample starts one, whatever `is_first` says."""
    is_bound = np.append(is_first.numpy(), True)
    is_bound[:: is_first.shape[1]] = True
    return torch.from_numpy(is_bound.nonzero()[0].astype(np.int32))


class CudnnAttention(AttentionKernel):
    """cuDNN's causal attention, for one shape of queries: it takes about a second to plan for each.

    Its mask is aligned top left. So the keys before the first query get a call of their own, with
    no mask, and the two results are weighed by their log-sum-exps.
    """

    name = "cuDNN"

    def __init__(self, shape: tuple[int, int]) -> None:
        self._shape = shape

    def serves(self, query: Tensor, options: AttentionOptions) -> bool:
        return query.shape[:2] == self._shape

    def forward(self, inputs: QKV, options: AttentionOptions) -> Sequence[Tensor]:
        (out, lse, *_, seed, offset, _), *past = (
            _aten._scaled_dot_product_cudnn_attention.default(
                *block, None, True, 0.0, is_causal, scale=options.scale
            )
            for block, is_causal in _blocks(inputs)
        )
        for past_out, past_lse, *_ in past:
            lead = (lse - past_lse).view(*out.shape[:3], 1)
            out.mul_(lead.sigmoid()).addcmul_(past_out, (-lead).sigmoid())
            lse = lse.logaddexp(past_lse)
        return out.transpose(1, 2), lse, seed, offset

    def backward(
        self,
        grad: Tensor,
        inputs: QKV,
        kept: Sequence[Tensor],
        options: AttentionOptions,
        into: QKV | None,
    ) -> QKV:
        grad, out = _transposed((grad, kept[0]))

        def gradients(block: Sequence[Tensor], is_causal: bool) -> list[Tensor]:
            rest = None, None, None, block[0].shape[2], block[1].shape[2], 0.0, is_causal
            return _transposed(
                _aten._scaled_dot_product_cudnn_attention_backward.default(
                    grad, *block, out, *kept[1:], *rest, scale=options.scale
                )
            )

        (dq, dk, dv), *past = starmap(gradients, _blocks(inputs))
        for past_dq, past_dk, past_dv in past:
            dq, dk, dv = dq.add_(past_dq), torch.cat([past_dk, dk], 1), torch.cat([past_dv, dv], 1)
        return dq, dk, dv


class FlashAttention(AttentionKernel):
    """FlashAttention, for any shape and window. With documents, all samples lie end to end."""

    name = "FlashAttention"

    def serves(self, query: Tensor, options: AttentionOptions) -> bool:
        return options.document_start is None or options.documents is not None

    def forward(self, inputs: QKV, options: AttentionOptions) -> Sequence[Tensor]:
        tensors, lengths = _sequences(inputs, inputs, options)
        out, lse, rng_state, unused, _ = _aten._flash_attention_forward.default(
            *tensors, *lengths, 0.0, True, False, **_keywords(options, lengths[3])
        )
        return out.view_as(inputs[0]) if options.documents else out, lse, rng_state, unused

    def backward(
        self,
        grad: Tensor,
        inputs: QKV,
        kept: Sequence[Tensor],
        options: AttentionOptions,
        into: QKV | None,
    ) -> QKV:
        out, lse, rng_state, unused = kept
        tensors, lengths = _sequences((grad, *inputs, out), inputs, options)
        grads = _aten._flash_attention_backward.default(
            *tensors, lse, *lengths, 0.0, True, rng_state, unused, **_keywords(options, lengths[3])
        )
        if options.documents:
            grads = map(Tensor.view_as, grads, inputs)
        grad_query, grad_key, grad_value = grads
        return grad_query, grad_key, grad_value


def _transposed(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [x.transpose(1, 2) for x in tensors]


def _blocks(inputs: QKV) -> list[tuple[list[Tensor], bool]]:
    """cuDNN's calls, and whether each is causal: the square on the diagonal, then any past."""
    query, key, value = inputs
    if not (past := key.shape[1] - query.shape[1]):
        return [(_transposed(inputs), True)]
    return [
        (_transposed((query, key[:, past:], value[:, past:])), True),
        (_transposed((query, key[:, :past], value[:, :past])), False),
    ]


def _keywords(options: AttentionOptions, longest: int) -> dict[str, float]:
    """FlashAttention's scale and window. It counts the keys on each side of the query's own."""
    if options.window is None or options.window >= longest:
        return {"scale": options.scale}
    return {"scale": options.scale, "window_size_left": options.window - 1, "window_size_right": 0}


def _sequences(
    tensors: Sequence[Tensor], inputs: QKV, options: AttentionOptions
) -> tuple[Sequence[Tensor], tuple[Tensor | None, Tensor | None, int, int]]:
    """The tensors as FlashAttention takes them, and its queries' and keys' bounds and lengths."""
    queries, keys = inputs[0].shape[1], inputs[1].shape[1]
    if options.documents is None:
        return tensors, (None, None, queries, keys)
    bounds, longest, of_queries = options.documents
    # It would take a single query a document for a decoding step.
    most_queries = max(2, min(longest, queries))
    lengths = bounds if of_queries is None else of_queries, bounds, most_queries, longest
    return [x.flatten(0, 1) for x in tensors], lengths
