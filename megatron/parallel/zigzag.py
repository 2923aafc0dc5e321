"""Attention over a sequence that lies in a zig-zag on the context-parallel ranks.

A sample is cut into 2C chunks, and rank r of C holds chunks r and 2C - 1 - r, so that all have the
same work under a causal mask. The ranks gather the keys and values, and each chunk of queries
attends to those up to its own end. Only a rank's own tokens are kept: backward gathers again, and
reduce-scatters the gradients of the keys and values.

The halves of the sequence travel apart. An early chunk needs only the first, so it is computed
while the second arrives, and in backward while the second's gradients leave.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from megatron.kernels import AttentionOptions, Heads, backend, self_attention
from megatron.kernels.attention.choice import KernelChoice, kernel_for
from megatron.kernels.attention.chunks import Chunk, zigzag_chunks
from megatron.kernels.attention.kernel import AttentionKernel
from megatron.kernels.function import Function
from megatron.kernels.heap import allocate
from megatron.kernels.rotary import rotary_tables
from megatron.kernels.specs import QKV
from megatron.parallel.group import Group, Wait


def zigzag_attention(
    qkv: Tensor,
    heads: Heads,
    options: AttentionOptions,
    choice: KernelChoice | AttentionKernel,
    group: Group,
    recomputes: bool = False,
) -> Tensor:
    """`kernels.self_attention` for a rank whose `qkv` holds its two chunks end to end.

    `options` describes the whole sequence, in global positions.
    """
    if group.size == 1:
        return self_attention(qkv, heads, options, choice, recomputes)
    held, starts = qkv.shape[1], options.document_start
    if held % 2:
        raise ValueError(f"a rank holds two equal chunks, got {held} positions")
    if starts is not None and starts.shape[1] != (length := held * group.size):
        raise ValueError(f"expected the documents of {length} positions, got {starts.shape[1]}")
    return _ZigzagAttention.apply(qkv, heads, options, choice, group, recomputes)


class _ZigzagAttention(Function):
    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        heads: Heads,
        options: AttentionOptions,
        choice: KernelChoice | AttentionKernel,
        group: Group,
        recomputes: bool,
    ) -> Tensor:
        chunks = zigzag_chunks(group.rank, group.size, qkv.shape[1] // 2, options)
        halves = [_Half(chunk, heads, options, choice, group) for chunk in chunks]
        own = [half.unpack(part) for half, part in zip(halves, qkv.chunk(2, 1), strict=True)]
        whole, (wait_for_early, wait_for_late) = _start_gathers(own, group)
        wait_for_early()
        early_out, *early_rest = halves[0].forward(own[0][0], whole)
        wait_for_late()
        late_out, *late_rest = halves[1].forward(own[1][0], whole)
        # The next layer keeps the joined output, so backward cuts its parts from that.
        out = torch.cat([early_out, late_out], 1)
        kept = () if recomputes else (out, *early_rest, *late_rest)
        ctx.save_for_backward(*own[0], *own[1], *kept)
        ctx.call = halves, group, len(early_rest)
        return out.flatten(2)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return torch.cat(_gradients(ctx, grad), 1), None, None, None, None, None


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of the early and the late chunk of the fused projection."""
    (early, late), group, count = ctx.call
    saved = ctx.saved_tensors
    own, early_kept, late_kept = (saved[:3], saved[3:6]), None, None
    if len(saved) > 6:
        (early_out, late_out), rest = saved[6].chunk(2, 1), saved[7:]
        early_kept, late_kept = (early_out, *rest[:count]), (late_out, *rest[count:])
    whole, waits = _start_gathers(own, group)
    sums, (early_grad, late_grad) = _empty(whole, whole.shape).zero_(), grad.chunk(2, 1)
    for wait in waits:
        wait()
    late_query = late.backward(late_grad, own[1][0], whole, late_kept, sums)
    late_sums = _start_scatter(sums[:, group.size :].flip(1), group)
    early_query = early.backward(early_grad, own[0][0], whole, early_kept, sums)
    early_sums = _start_scatter(sums[:, : group.size], group)
    late_qkv = late.pack(late_query, *late_sums())
    return early.pack(early_query, *early_sums()), late_qkv


class _Half:
    """The work on one of a rank's two chunks. `whole` is what `_start_gathers` fills."""

    def __init__(
        self,
        chunk: Chunk,
        heads: Heads,
        options: AttentionOptions,
        choice: KernelChoice | AttentionKernel,
        group: Group,
    ) -> None:
        self._chunk, self._heads, self._options, self._choice = chunk, heads, options, choice
        self._length = 2 * group.size * chunk.size

    def unpack(self, qkv: Tensor) -> QKV:
        groups, _, channels, _ = self._heads
        return backend(qkv).unpack_heads(qkv.contiguous(), groups, channels, *self._rotation(qkv))

    def pack(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return backend(query).pack_heads(query, key, value, *self._rotation(query))

    def forward(self, query: Tensor, whole: Tensor) -> Sequence[Tensor]:
        inputs, options = self._call(query, whole)
        choice = self._choice
        self._kernel = kernel_for(inputs, options, choice) if isinstance(choice, str) else choice
        return self._kernel.forward(inputs, options)

    def backward(
        self,
        grad: Tensor,
        query: Tensor,
        whole: Tensor,
        kept: Sequence[Tensor] | None,
        sums: Tensor,
    ) -> Tensor:
        """The queries' gradient. Those of the keys and values are added to `sums`."""
        inputs, options = self._call(query, whole)
        out, *rest = kept or self._kernel.forward(inputs, options)
        grad, kept = _dense(grad).view_as(query), (_dense(out), *rest)
        grad_query, *parts = self._kernel.backward(grad, inputs, kept, options, None)
        for total, part in zip(self._seen(sums), parts, strict=True):
            total.add_(part.unflatten(1, (-1, self._chunk.size)))
        return grad_query

    def _call(self, query: Tensor, whole: Tensor) -> tuple[QKV, AttentionOptions]:
        """What the kernel takes. The keys and values of a single sample need no copy."""
        key, value = (_dense(x).flatten(1, 2) for x in self._seen(whole))
        return (query, key, value), self._chunk.narrow(self._options)

    def _seen(self, whole: Tensor) -> Sequence[Tensor]:
        """The keys and the values in sight, each as [sample, chunk, position, group, channel]."""
        return whole[:, self._chunk.first_seen : self._chunk.number + 1].transpose(1, 2).unbind()

    def _rotation(self, x: Tensor) -> tuple[Tensor | None, Tensor | None, bool]:
        if (rotary := self._heads.rotary) is None:
            return None, None, False
        (cos, sin), first = rotary_tables(rotary, self._length, x.device), self._chunk.queries.start
        return cos[first:], sin[first:], rotary.interleaved


def _start_gathers(own: Sequence[QKV], group: Group) -> tuple[Tensor, list[Wait]]:
    """All keys and values, and a wait for each half.

    They are [key or value, chunk, sample, position, group, channel], with the chunks in order.
    """
    whole = _empty(own[0][1], (2, 2 * group.size, *own[0][1].shape))
    halves = whole.chunk(2, 1)
    early, late = (
        group.start_all_gathers(half.unbind(), inputs[1:])
        for half, inputs in zip(halves, own, strict=True)
    )

    def wait_and_reverse() -> None:
        late()
        halves[1].copy_(halves[1].flip(1))

    return whole, [early, wait_and_reverse]


def _start_scatter(half: Tensor, group: Group) -> Callable[[], Sequence[Tensor]]:
    """Sums [key or value, rank, ...] over the ranks. The result waits for this rank's part."""
    own = _empty(half, half[:, 0].shape).unbind()
    wait = group.start_reduce_scatters(half.unbind(), own)

    def arrived() -> Sequence[Tensor]:
        wait()
        return own

    return arrived


def _dense(x: Tensor) -> Tensor:
    """x with the strides of a new tensor. cuDNN would plan again even for another unused stride."""
    return x.contiguous().view(-1).view_as(x)


def _empty(like: Tensor, shape: Sequence[int]) -> Tensor:
    return allocate(like, shape) if like.is_cpu else like.new_empty(shape)
