"""The CPU's backend: each function checks its tensors, allocates the results and calls C++.

`reference` defines what each of them computes.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from megatron.kernels.attention.tiled import TiledAttention, first_visible_keys
from megatron.kernels.heap import allocate
from megatron.kernels.native import expect, launch
from megatron.kernels.philox import Dropout
from megatron.kernels.specs import QKV, Activation, AdamStep, AttentionOptions, QKNorm

_FLOAT32 = (torch.float32,)

# A sum is split into chunks by its size alone, so the thread count cannot change its rounding.
_ROWS_A_CHUNK = 32
_ELEMENTS_A_CHUNK = 1 << 14
_MOST_CHUNKS = 256


def fill_normal(out: Tensor, key: int, std: float, first_index: int, row_stride: int) -> None:
    rows, columns = out.shape
    expect(out.shape, out)
    if first_index < 0 or row_stride < 0:
        raise ValueError(f"a stream starts at 0, got index {first_index} and stride {row_stride}")
    launch("fill_normal", out, rows, columns, key, std, first_index, row_stride)


def add_column_sums(column_sum: Tensor, x: Tensor) -> None:
    x = x.contiguous()
    rows, columns = _as_matrix(x)
    expect((columns,), column_sum)
    launch("add_column_sums", column_sum, x, rows, columns, *_partials(x, rows, columns))


def norm_forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, centre: bool, plus_one: bool = False
) -> tuple[Tensor, Tensor | None, Tensor]:
    rows, columns = _as_matrix(x)
    expect((columns,), weight, bias)
    y = allocate(x, dtype=weight.dtype)
    rstd = x.new_empty(x.shape[:-1], dtype=torch.float32)
    mean = torch.empty_like(rstd) if centre else None
    launch("norm_forward", y, mean, rstd, x, weight, bias, rows, columns, eps, plus_one)
    return y, mean, rstd


def norm_backward(
    grad: Tensor,
    grad_skip: Tensor | None,
    x: Tensor,
    weight: Tensor,
    mean: Tensor | None,
    rstd: Tensor,
    weight_sum: Tensor,
    bias_sum: Tensor | None,
    plus_one: bool = False,
) -> Tensor:
    rows, columns = _as_matrix(x)
    expect(x.shape, grad, grad_skip)
    expect((columns,), weight, weight_sum, bias_sum)
    expect(x.shape[:-1], mean, rstd, dtypes=_FLOAT32)
    grad_x = allocate(x)
    inputs = grad, grad_skip, x, weight, mean, rstd
    partials = _partials(x, rows, 2 * columns)
    outputs = grad_x, weight_sum, bias_sum
    launch("norm_backward", *outputs, *inputs, rows, columns, *partials, plus_one)
    return grad_x


def qk_norm_moments(qkv: Tensor, norm: QKNorm) -> Tensor:
    moments = qkv.new_empty((*qkv.shape[:-1], 2, 2), dtype=torch.float64)
    shape = _fused_shape(qkv, norm, moments)
    launch("qk_norm_moments", moments, qkv, shape, norm.centre, norm.ranks)
    return moments


def qk_norm_forward(
    qkv: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    q_bias: Tensor | None,
    k_bias: Tensor | None,
    moments: Tensor | None,
    norm: QKNorm,
) -> Tensor:
    y, weights = allocate(qkv), (q_weight, k_weight, q_bias, k_bias)
    shape = _fused_shape(qkv, norm, moments, *weights)
    options = norm.eps, norm.centre, norm.plus_one, norm.wide
    launch("qk_norm_forward", y, qkv, *weights, moments, shape, *options)
    return y


def qk_norm_projections(
    grad: Tensor, qkv: Tensor, q_weight: Tensor, k_weight: Tensor, moments: Tensor, norm: QKNorm
) -> Tensor:
    expect(qkv.shape, grad)
    shape = _fused_shape(qkv, norm, moments, q_weight, k_weight)
    projections = torch.empty_like(moments, dtype=torch.float32)
    inputs = grad, qkv, q_weight, k_weight, moments
    launch("qk_norm_projections", projections, *inputs, shape, norm.eps, norm.plus_one, norm.ranks)
    return projections


def qk_norm_backward(
    grad: Tensor,
    qkv: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    moments: Tensor | None,
    norm: QKNorm,
    projections: Tensor | None,
    *sums: Tensor | None,
) -> Tensor:
    expect(qkv.shape, grad)
    expect((*qkv.shape[:-1], 2, 2), projections, dtypes=_FLOAT32)
    shape = _fused_shape(qkv, norm, moments, q_weight, k_weight, *sums)
    grad_qkv, inputs = allocate(qkv), (grad, qkv, q_weight, k_weight, moments, projections)
    options = norm.eps, norm.centre, norm.plus_one, norm.wide
    partials = _partials(qkv, shape[0], 2 * sum(norm.widths))
    launch("qk_norm_backward", grad_qkv, *sums, *inputs, shape, *options, *partials)
    return grad_qkv


def activation_forward(x: Tensor, bias: Tensor | None, activation: Activation) -> Tensor:
    rows, columns = _as_matrix(x)
    expect((columns,), bias)
    outputs = _activation_outputs(columns, activation)
    y = allocate(x, (*x.shape[:-1], outputs))
    launch("activation_forward", y, x, bias, rows, outputs, *activation)
    return y


def activation_backward(
    grad: Tensor, x: Tensor, bias: Tensor | None, activation: Activation, bias_sum: Tensor | None
) -> Tensor:
    rows, columns = _as_matrix(x)
    outputs = _activation_outputs(columns, activation)
    expect((columns,), bias, bias_sum)
    expect((*x.shape[:-1], outputs), grad)
    grad_x = allocate(x)
    partials = _partials(x, rows, columns, wanted=bias_sum is not None)
    tensors = grad_x, bias_sum, grad, x, bias
    launch("activation_backward", *tensors, rows, outputs, *activation, *partials)
    return grad_x


def dropout_add_forward(
    x: Tensor, bias: Tensor | None, residual: Tensor | None, dropout: Dropout | None
) -> Tensor:
    samples, positions, columns = x.shape
    expect(x.shape, x, residual)
    expect((columns,), bias)
    y = allocate(x if residual is None else residual)
    launch("dropout_add_forward", y, x, bias, residual, samples, positions, columns, dropout)
    return y


def dropout_add_backward(
    grad: Tensor, dropout: Dropout | None, dtype: torch.dtype, bias_sum: Tensor | None
) -> Tensor:
    if dropout is None and dtype == grad.dtype:
        if bias_sum is not None:
            add_column_sums(bias_sum, grad)
        return grad
    samples, positions, columns = grad.shape
    grad_x = allocate(grad, dtype=dtype)
    expect(grad.shape, grad, grad_x)
    expect((columns,), bias_sum)
    partials = _partials(grad, samples * positions, columns, wanted=bias_sum is not None)
    launch("dropout_add_backward", grad_x, bias_sum, grad, *grad.shape, dropout, *partials)
    return grad_x


def dropout_add_norm_forward(
    x: Tensor,
    x_bias: Tensor | None,
    residual: Tensor,
    dropout: Dropout | None,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    centre: bool,
    plus_one: bool = False,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
    shape = samples, positions, columns = x.shape
    expect(shape, x, residual)
    expect((columns,), x_bias, weight, bias)
    summed, y = allocate(residual), allocate(x, dtype=weight.dtype)
    rstd = x.new_empty((samples, positions), dtype=torch.float32)
    mean = torch.empty_like(rstd) if centre else None
    outputs, inputs = (summed, y, mean, rstd), (x, x_bias, residual, weight, bias)
    launch("dropout_add_norm_forward", *outputs, *inputs, *shape, dropout, eps, plus_one)
    return outputs


def dropout_add_norm_backward(
    grad: Tensor,
    grad_skip: Tensor,
    summed: Tensor,
    weight: Tensor,
    mean: Tensor | None,
    rstd: Tensor,
    weight_sum: Tensor,
    bias_sum: Tensor | None,
    dropout: Dropout | None,
    dtype: torch.dtype,
    x_bias_sum: Tensor | None,
    plus_one: bool = False,
) -> tuple[Tensor, Tensor]:
    shape = samples, positions, columns = summed.shape
    grad_summed = allocate(summed)
    grad_x = allocate(summed, dtype=dtype) if dropout or dtype != summed.dtype else None
    expect(shape, grad, grad_skip, summed, grad_x)
    expect((columns,), weight, weight_sum, bias_sum, x_bias_sum)
    expect((samples, positions), mean, rstd, dtypes=_FLOAT32)
    outputs = grad_summed, grad_x, weight_sum, bias_sum, x_bias_sum
    inputs = grad, grad_skip, summed, weight, mean, rstd
    partials = _partials(summed, samples * positions, 3 * columns)
    launch("dropout_add_norm_backward", *outputs, *inputs, *shape, dropout, *partials, plus_one)
    return grad_summed, grad_summed if grad_x is None else grad_x


def softmax_forward(
    products: Tensor, options: AttentionOptions, first_query: int
) -> tuple[Tensor, Tensor]:
    expect(products.shape, products)
    expect(products.shape[1:2], options.alibi_slopes, dtypes=_FLOAT32)
    dropped = None if options.dropout is None else allocate(products)
    masks = _softmax_masks(products, options, first_query)
    launch("softmax_forward", products, dropped, options.alibi_slopes, *masks)
    return products, products if dropped is None else dropped


def softmax_backward(
    grad: Tensor, probabilities: Tensor, options: AttentionOptions, first_query: int
) -> tuple[Tensor, Tensor]:
    expect(grad.shape, grad, probabilities)
    dropped = None if options.dropout is None else allocate(grad)
    masks = _softmax_masks(grad, options, first_query)
    launch("softmax_backward", grad, dropped, probabilities, *masks)
    return grad, probabilities.to(grad.dtype) if dropped is None else dropped


def unpack_heads(
    qkv: Tensor,
    groups: int,
    channels: int,
    cos: Tensor | None,
    sin: Tensor | None,
    interleaved: bool = False,
) -> QKV:
    samples, positions, width = qkv.shape
    query = allocate(qkv, (samples, positions, width // channels - 2 * groups, channels))
    shape = samples, positions, groups, channels
    apart = query, allocate(qkv, shape), allocate(qkv, shape)
    _move_heads(qkv, apart, cos, sin, interleaved, packs=False)
    return apart


def pack_heads(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    interleaved: bool = False,
) -> Tensor:
    samples, positions, heads, channels = query.shape
    groups = key.shape[2]
    expect(query.shape, query, strided=True)
    expect((samples, positions, groups, channels), key, value, strided=True)
    qkv = allocate(query, (samples, positions, (heads + 2 * groups) * channels))
    apart = [x if x.stride(3) == 1 else x.contiguous() for x in (query, key, value)]
    _move_heads(qkv, apart, cos, sin, interleaved, packs=True)
    return qkv


def decode_attention(
    qkv: Tensor,
    cache: Tensor,
    length: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    options: AttentionOptions,
    interleaved: bool = False,
) -> Tensor:
    (_, _, groups, _, channels), last = cache.shape, int(length)
    if cos is not None and sin is not None:
        cos, sin = cos[last:], sin[last:]
    query, key, value = unpack_heads(qkv, groups, channels, cos, sin, interleaved)
    keys, values = cache[:, :, :, : last + 1].transpose(2, 3)
    keys[:, last:], values[:, last:] = key, value
    if options.document_start is not None:
        options = options._replace(document_start=options.document_start.expand(-1, last + 1))
    return TiledAttention().forward((query, keys, values), options)[0].flatten(2)


def log_sum_exp(logits: Tensor, columns: int, soft_cap: float | None = None) -> Tensor:
    rows, width, columns = _logit_sizes(logits, columns)
    out = logits.new_empty(rows, dtype=torch.float32)
    launch("log_sum_exp", out, logits, rows, width, columns, soft_cap or 0)
    return out


def cross_entropy_backward(
    logits: Tensor,
    columns: int,
    lse: Tensor,
    targets: Tensor,
    grad: Tensor,
    z_loss: float = 0,
    soft_cap: float | None = None,
) -> None:
    sizes = rows, _, _ = _logit_sizes(logits, columns)
    # The gradient of a sum is one value, expanded.
    targets, grad = targets.long().contiguous(), grad.float().contiguous()
    expect((rows,), lse, grad, dtypes=_FLOAT32)
    expect((rows,), targets, dtypes=(torch.int64,))
    launch("cross_entropy_backward", logits, lse, targets, grad, *sizes, z_loss, soft_cap or 0)


def sum_of_squares(*flats: Tensor) -> Tensor:
    chunks = [_chunks(x.numel(), _ELEMENTS_A_CHUNK) for x in flats]
    partials = flats[0].new_empty(sum(chunks), dtype=torch.float64)
    for x, count, sums in zip(flats, chunks, partials.split(chunks), strict=True):
        expect(x.shape, x)
        launch("sum_of_squares", sums, count, x, x.numel())
    return partials.sum()


def adamw(
    master: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    rounded: Tensor | None,
    step: AdamStep,
) -> None:
    expect(master.shape, master, exp_avg, exp_avg_sq, dtypes=_FLOAT32)
    expect(master.shape, grad, rounded)
    launch("adamw", master, grad, exp_avg, exp_avg_sq, rounded, master.numel(), step)


def _as_matrix(x: Tensor) -> tuple[int, int]:
    expect(x.shape, x)
    return math.prod(x.shape[:-1]), x.shape[-1]


def _chunks(size: int, chunk_size: int) -> int:
    return min(max(size // chunk_size, 1), _MOST_CHUNKS)


def _partials(
    like: Tensor, rows: int, columns: int, wanted: bool = True
) -> tuple[Tensor | None, int]:
    """Room for the column sums of each chunk of rows, and the number of chunks."""
    chunks = _chunks(rows, _ROWS_A_CHUNK)
    return allocate(like, (chunks, columns), torch.float32) if wanted else None, chunks


def _fused_shape(
    qkv: Tensor, norm: QKNorm, moments: Tensor | None, *vectors: Tensor | None
) -> tuple[int, int, int, int]:
    """Tokens, groups, sharing and channels. `vectors` are the queries' and the keys' in turn."""
    tokens = qkv.shape[:-1]
    expect((*tokens, norm.groups * (norm.sharing + 2) * norm.channels), qkv)
    expect((*tokens, 2, 2), moments, dtypes=(torch.float64,))
    for part, width in enumerate(norm.widths):
        expect((width,), *vectors[part::2])
    return math.prod(tokens), norm.groups, norm.sharing, norm.channels


def _activation_outputs(columns: int, activation: Activation) -> int:
    if activation.gated and columns % 2:
        raise ValueError(f"a gated activation needs pairs of columns, got {columns}")
    return columns // 2 if activation.gated else columns


def _softmax_masks(
    block: Tensor, options: AttentionOptions, first_query: int
) -> tuple[object, ...]:
    """The last arguments of both softmax kernels."""
    samples, _, queries, _ = block.shape
    if first_query < 0:
        raise ValueError(f"queries start at 0, got {first_query}")
    positions = range(first_query, first_query + queries)
    start = first_visible_keys(options, samples, positions, block.device)
    expect((samples, queries), start, dtypes=(torch.int32,))
    return start, block.shape, options.first_head, first_query, options.scale, options.dropout


def _move_heads(
    qkv: Tensor,
    apart: Sequence[Tensor],
    cos: Tensor | None,
    sin: Tensor | None,
    interleaved: bool,
    packs: bool,
) -> None:
    samples, positions, heads, channels = shape = apart[0].shape
    groups = apart[1].shape[2]
    rows, pairs = (positions, 0) if cos is None else cos.shape
    if heads % groups:
        raise ValueError(f"{heads} query heads cannot share {groups} key heads evenly")
    if 2 * pairs > channels:
        raise ValueError(f"cannot turn {pairs} pairs of {channels} channels")
    expect((samples, positions, (heads + 2 * groups) * channels), qkv)
    expect((max(rows, positions), pairs), cos, sin)
    launch("move_heads", qkv, *apart, cos, sin, shape, groups, pairs, packs, interleaved)


def _logit_sizes(logits: Tensor, columns: int) -> tuple[int, int, int]:
    rows, width = logits.shape
    expect(logits.shape, logits)
    if columns < 0:
        raise ValueError(f"cannot use {columns} columns")
    return rows, width, min(columns, width)
