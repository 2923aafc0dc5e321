"""Attention in our own Triton kernels: every mask and dtype, in memory linear in the sequence.

The matrix of scores is never stored (Dao et al., 2022). A program holds a tile of one head's
queries and walks over the keys, a step at a time. For each query it keeps the highest score so far,
the sum of the weights and the weighted sum of the values, and it rescales both sums when the
highest score rises. Only each query's log-sum-exp (`lse`) is saved, from which backward makes any
probability again. Backward has two kernels: one holds queries, and one holds keys.

A walk covers only what its tile can see: from the start of the document or the sliding window to
the diagonal. With a window, the time of all three kernels so grows with window times length.

Dropout is the same on any layout, and gradients repeat bit for bit. Hopper's tiles for heads of up
to 128 were timed on an H100. The others are from the compiler's count of registers and spills.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron.kernels.attention.kernel import TRITON_NAMES, AttentionKernel
from megatron.kernels.gpu.attention_backward import key_value_gradients, query_gradient
from megatron.kernels.gpu.attention_forward import attention_forward
from megatron.kernels.gpu.attention_tiles import Layout
from megatron.kernels.gpu.launch import launcher
from megatron.kernels.gpu.philox import dropout_arguments
from megatron.kernels.gpu.soft_cap import cap_argument
from megatron.kernels.gpu.tiles import ceil_div, power_of_two
from megatron.kernels.specs import QKV, AttentionOptions


class Walk(NamedTuple):
    """How one kernel's programs cover the scores: each holds a `tile`, and moves by a `step`."""

    #: Positions that a program holds: a multiple of `step`, or for keys a divisor.
    tile: int
    step: int
    warps: int
    stages: int


#: The walks of the forward pass, the queries' gradient, and the keys' and values'.
Tiling = tuple[Walk, Walk, Walk]

# By head size. Small tiles let programs share a multiprocessor, and large ones share loads.
_WIDE_HEADS = Walk(64, 32, 4, 1), Walk(32, 32, 4, 1), Walk(32, 32, 4, 1)
_HOPPER: dict[int, list[Tiling]] = {
    64: [
        (Walk(64, 64, 4, 3), Walk(64, 64, 4, 3), Walk(64, 32, 4, 3)),
        (Walk(128, 64, 8, 3), Walk(64, 32, 4, 3), Walk(64, 64, 4, 3)),
    ],
    128: [
        (Walk(64, 64, 4, 3), Walk(128, 64, 8, 3), Walk(64, 32, 4, 3)),
        (Walk(128, 64, 8, 3), Walk(64, 32, 4, 3), Walk(128, 32, 8, 3)),
    ],
    256: [_WIDE_HEADS],
}
#: These fit in 99 KB. A tile that is lower than it is wide would have its warps split by columns.
_AMPERE_AND_LATER: dict[int, list[Tiling]] = {
    64: [
        (Walk(64, 64, 4, 3), Walk(64, 64, 4, 2), Walk(64, 32, 4, 2)),
        (Walk(128, 32, 4, 3), Walk(128, 32, 8, 3), Walk(128, 32, 8, 3)),
    ],
    128: [
        (Walk(128, 64, 8, 2), Walk(128, 32, 8, 2), Walk(128, 32, 8, 2)),
        (Walk(64, 32, 4, 2), Walk(64, 32, 4, 2), Walk(64, 32, 4, 2)),
    ],
    256: [_WIDE_HEADS],
}
_TF32 = {64: Walk(64, 32, 4, 1), 128: Walk(32, 32, 4, 1), 256: Walk(16, 16, 4, 1)}
#: In float32, and before Ampere. Larger tiles of wide heads spill kilobytes of registers.
_WITHOUT_TENSOR_CORES = {64: Walk(32, 16, 4, 1), 128: Walk(16, 16, 8, 1), 256: Walk(16, 16, 8, 1)}
#: 16 keys and 16 queries of 256 float32 channels, with their values and gradients, overfill 64 KB.
_FEW_KEYS = Walk(8, 16, 8, 1)


def triton_kernels(major: int, dtype: torch.dtype, channels: int) -> list[AttentionKernel]:
    """A kernel for each tiling that suits a card of this compute capability, the likelier first."""
    width = max(64, power_of_two(channels))
    if major >= 8 and dtype != torch.float32:
        tilings = (_HOPPER if major == 9 and not torch.version.hip else _AMPERE_AND_LATER)[width]
        return list(map(TritonAttention, TRITON_NAMES, tilings))
    is_tf32 = major >= 8 and torch.get_float32_matmul_precision() != "highest"
    walk = (_TF32 if is_tf32 else _WITHOUT_TENSOR_CORES)[width]
    keys = _FEW_KEYS if major < 8 and (width, dtype) == (256, torch.float32) else walk
    return [TritonAttention(TRITON_NAMES[0], (walk, walk, keys), "tf32" if is_tf32 else "ieee")]


class TritonAttention(AttentionKernel):
    """Our GPU kernel with one tiling. Inputs are views of one fused projection, or contiguous."""

    writes_in_place = True

    def __init__(self, name: str, tiling: Tiling, precision: str = "ieee") -> None:
        self.name, self._precision = name, precision
        self._forward, self._queries, self._keys = tiling

    def forward(self, inputs: QKV, options: AttentionOptions) -> Sequence[Tensor]:
        query, (layout, common) = inputs[0], self._arguments(inputs, options)
        samples, queries, heads, _ = shape = query.shape
        out = query.new_empty(*shape)
        lse = query.new_empty(samples, heads, queries, dtype=torch.float32)
        past = inputs[1].shape[1] - queries
        _over(query, attention_forward, self._forward, layout, past)(*inputs, out, lse, *common)
        return out, lse

    def backward(
        self,
        grad: Tensor,
        inputs: QKV,
        kept: Sequence[Tensor],
        options: AttentionOptions,
        into: QKV | None,
    ) -> QKV:
        dq, dk, dv = into or (x.new_empty_strided(x.shape, x.stride()) for x in inputs)
        (out, lse), (layout, common) = kept, self._arguments(inputs, options)
        tensors = *inputs, grad, lse, torch.empty_like(lse)
        past = dk.shape[1] - dq.shape[1]
        _over(dq, query_gradient, self._queries, layout, past)(*tensors, out, dq, *common)
        _over(dk, key_value_gradients, self._keys, layout)(*tensors, dk, dv, *common)
        return dq, dk, dv

    def _arguments(self, inputs: QKV, options: AttentionOptions) -> tuple[Layout, tuple[Any, ...]]:
        """What all three kernels take, after their own tensors."""
        query, key, _ = inputs
        (_, queries, heads, channels), (_, positions, groups, _) = query.shape, key.shape
        sizes = heads, groups, heads // groups, channels, max(16, power_of_two(channels))
        # An axis of one has any stride.
        strides = query.stride(int(queries > 1)), key.stride(int(positions > 1)), query.stride(2)
        starts, window = options.document_start, options.window
        return Layout(*sizes, *strides, self._precision), (
            options.alibi_slopes,
            None if starts is None else starts[:, :positions].contiguous(),
            None if window is None else min(window, positions),
            positions,
            positions - queries or None,
            float(options.scale),
            cap_argument(options.soft_cap, options.scale),
            options.first_head,
            *dropout_arguments(options.dropout, query),
        )


def _over(held: Tensor, kernel: Any, walk: Walk, layout: Any, past: int = 0) -> Any:
    """The kernel, ready to launch with one program for each tile of each head of `held`."""
    samples, positions, heads, _ = held.shape
    tile, step, warps, stages = walk
    programs = samples * heads * (ceil_div(past + positions, tile) - past // tile)
    return launcher(kernel, programs, warps, L=layout, TILE=tile, STEP=step, num_stages=stages)
