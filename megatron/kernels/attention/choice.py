"""Chooses the attention kernel for a call.

CPU and meta tensors get the tiled C++ kernel. On a GPU, each variant of attention has a ranking of
the kernels that can compute it. A call goes to the first that serves it, or else to the softmax in
bands. `trial` makes the rankings at the start of a run. A variant that it has not seen has its
candidates in their usual order.
"""

from typing import Literal, NamedTuple

import torch

from megatron.kernels.attention.banded import BandedAttention
from megatron.kernels.attention.kernel import TRITON_NAMES, WIDEST_HEAD, AttentionKernel
from megatron.kernels.attention.library import library_kernels
from megatron.kernels.attention.softmax import SoftmaxAttention
from megatron.kernels.attention.tiled import TiledAttention
from megatron.kernels.dispatch import uses_triton
from megatron.kernels.specs import QKV, AttentionOptions
from megatron.kernels.triton_loader import keep_cache_on_node

#: The values of `--attention-backend`.
KernelChoice = Literal["auto", "softmax"]

#: The names of all candidates on any card, the likeliest winner first.
NAMES = "cuDNN", "FlashAttention", *TRITON_NAMES

SOFTMAX, _BANDED, _TILED = SoftmaxAttention(), BandedAttention(), TiledAttention()


class Variant(NamedTuple):
    """A kind of attention call: all that decides its kernel but its samples and positions."""

    device: torch.device
    dtype: torch.dtype
    heads: int
    groups: int
    channels: int
    has_dropout: bool
    has_documents: bool
    has_alibi: bool
    is_deterministic: bool
    window: int | None = None
    has_soft_cap: bool = False

    @classmethod
    def of(cls, inputs: QKV, options: AttentionOptions) -> "Variant":
        query, key, _ = inputs
        _, _, heads, channels = query.shape
        return cls(
            query.device,
            query.dtype,
            heads,
            key.shape[2],
            channels,
            options.dropout is not None,
            options.document_start is not None,
            options.alibi_slopes is not None,
            torch.are_deterministic_algorithms_enabled(),
            options.window,
            bool(options.soft_cap),
        )


#: Each variant's kernels, best first. They are global, as facts about the process's card.
rankings: dict[Variant, list[AttentionKernel]] = {}
#: The names of the kernels that have failed a trial.
dropped: set[str] = set()


def kernel_for(inputs: QKV, options: AttentionOptions, choice: KernelChoice) -> AttentionKernel:
    """The best kernel that can take this call."""
    query = inputs[0]
    if choice == "auto" and (query.is_cpu or query.is_meta):
        return _TILED
    if choice == "auto" and query.is_cuda and query.shape[3] <= WIDEST_HEAD:
        variant = Variant.of(inputs, options)
        if variant not in rankings:
            rankings[variant] = candidates(variant)
        for kernel in rankings[variant]:
            if kernel.serves(query, options):
                return kernel
        return _BANDED
    return SOFTMAX


def candidates(
    variant: Variant, fixed_shape: tuple[int, int] | None = None
) -> list[AttentionKernel]:
    """The kernels that compute a variant without storing the scores, the likeliest winner first.

    `fixed_shape` is the samples and queries of every call, if they never change and no window
    hides a key.
    """
    device, dtype, heads, groups, channels, *_ = variant
    if channels > WIDEST_HEAD:
        return []
    kernels = []
    # The libraries round dropout's rate, draw other masks on every layout, and add with atomics.
    needs_ours = variant.has_dropout or variant.is_deterministic
    if not (needs_ours or variant.has_alibi or variant.has_soft_cap):
        shape = None if variant.has_documents else fixed_shape  # cuDNN has only the causal mask.
        kernels = library_kernels(device, dtype, heads, groups, channels, shape)
    if uses_triton(device):
        keep_cache_on_node()
        from megatron.kernels.gpu.attention import triton_kernels

        # A second set of tiles takes seconds to compile, and is unlikely to beat a library.
        ours = triton_kernels(torch.cuda.get_device_capability(device)[0], dtype, channels)
        kernels += ours[:1] if kernels or variant.is_deterministic else ours
    return [kernel for kernel in kernels if kernel.name not in dropped]
