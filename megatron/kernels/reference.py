"""The reference: every kernel in plain PyTorch, which the C++ and Triton backends must match.

Tensors are contiguous unless noted, and maths is in float32 whatever their dtype. An argument named
`*_sum` is a float32 gradient buffer that the kernel adds to. Results repeat bit for bit, or
weights replicated over tensor-parallel ranks would drift apart.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron.kernels.philox import Dropout, hidden_keep_mask, keep_mask, standard_normal
from megatron.kernels.specs import QKV, Activation, AdamStep, AttentionOptions, QKNorm

_NORMALS_AT_ONCE = 1 << 22

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "gelu_erf": F.gelu,
    "relu": F.relu,
    "squared_relu": lambda x: F.relu(x).square(),
    "silu": F.silu,
    "identity": lambda x: x,
}
#: From the result's gradient and the input, to the input's gradient.
_DERIVATIVES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "gelu_tanh": lambda grad, x: torch.ops.aten.gelu_backward(grad, x, approximate="tanh"),
    "gelu_erf": torch.ops.aten.gelu_backward,
    "relu": lambda grad, x: torch.ops.aten.threshold_backward(grad, x, 0),
    "squared_relu": lambda grad, x: 2 * grad * F.relu(x),
    "silu": torch.ops.aten.silu_backward,
    "identity": lambda grad, x: grad.clone(),
}


def fill_normal(out: Tensor, key: int, std: float, first_index: int, row_stride: int) -> None:
    """Set out[r, c] to value `first_index + r * row_stride + c` of the key's N(0, std²) stream."""
    rows, columns = out.shape
    column = torch.arange(columns, device=out.device)
    step = max(1, _NORMALS_AT_ONCE // columns)
    for first in range(0, rows, step):
        row = torch.arange(first, min(first + step, rows), device=out.device).unsqueeze(1)
        out[first : first + step] = std * standard_normal(
            key, first_index + row * row_stride + column
        )


def add_column_sums(column_sum: Tensor, x: Tensor) -> None:
    """Add up the rows of x [..., column]."""
    column_sum += x.reshape(-1, x.shape[-1]).sum(0, dtype=torch.float32)


def norm_forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, centre: bool, plus_one: bool = False
) -> tuple[Tensor, Tensor | None, Tensor]:
    """LayerNorm over the last axis, or RMSNorm without `centre`.

    With `plus_one`, the gain is the weight plus one. Returns the result in the weight's dtype, and
    each row's mean and inverse deviation.
    """
    mean = x.float().mean(-1) if centre else None
    centred = x.float() if mean is None else x - mean.unsqueeze(-1)
    rstd = (centred.square().mean(-1) + eps).rsqrt()
    y = _biased(centred * rstd.unsqueeze(-1) * _gain(weight, plus_one), bias)
    return y.to(weight.dtype), mean, rstd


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
    """The gradient of x, plus `grad_skip`, which came round the norm. Both have x's dtype."""
    rstd = rstd.unsqueeze(-1)
    normed = (x if mean is None else x - mean.unsqueeze(-1)) * rstd
    add_column_sums(weight_sum, grad * normed)
    if bias_sum is not None:
        add_column_sums(bias_sum, grad)
    scaled = grad.float() * _gain(weight, plus_one)
    grad_x = scaled - normed * (scaled * normed).mean(-1, keepdim=True)
    if mean is not None:
        grad_x -= scaled.mean(-1, keepdim=True)
    return _biased(grad_x * rstd, grad_skip).to(x.dtype)


def qk_norm_moments(qkv: Tensor, norm: QKNorm) -> Tensor:
    """This rank's share of each wide vector's mean and mean square, as [..., queries or keys, 2].

    They are float64, so that the variance survives the subtraction that follows their sum.
    """
    mean, variance = (
        torch.cat(each, -2).double()
        for each in zip(*(_spread(x, norm) for x in _normed_vectors(qkv, norm)), strict=True)
    )
    return torch.cat([mean, variance + mean * mean], -1) / norm.ranks


def qk_norm_forward(
    qkv: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    q_bias: Tensor | None,
    k_bias: Tensor | None,
    moments: Tensor | None,
    norm: QKNorm,
) -> Tensor:
    """The fused projection with normalised queries and keys. `moments` are summed over ranks."""
    (query, _), (key, _) = _standardised(qkv, moments, norm)
    query = _biased(query * _gain(q_weight, norm.plus_one), q_bias)
    key = _biased(key * _gain(k_weight, norm.plus_one), k_bias)
    return _with_vectors(qkv, (query, key), norm)


def qk_norm_projections(
    grad: Tensor, qkv: Tensor, q_weight: Tensor, k_weight: Tensor, moments: Tensor, norm: QKNorm
) -> Tensor:
    """This rank's share of the two means that each wide vector's gradient needs, like `moments`."""
    grads, parts = _normed_vectors(grad, norm), _standardised(qkv, moments, norm)
    means = [
        _projections(dy * _gain(weight, norm.plus_one), normed)
        for dy, weight, (normed, _) in zip(grads, (q_weight, k_weight), parts, strict=True)
    ]
    return torch.cat(means, -2) / norm.ranks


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
    """The gradient of qkv. `sums` are those of the queries' and keys' weights, then biases."""
    grads, results = _normed_vectors(grad, norm), []
    for part, (normed, rstd) in enumerate(_standardised(qkv, moments, norm)):
        for total, terms in zip(sums[part::2], (grads[part] * normed, grads[part]), strict=True):
            if total is not None:
                add_column_sums(total, terms)
        scaled = grads[part] * _gain((q_weight, k_weight)[part], norm.plus_one)
        shared = None if projections is None else projections.narrow(-2, part, 1)
        shift, along = (_projections(scaled, normed) if shared is None else shared).split(1, -1)
        results.append((scaled - shift * norm.centre - normed * along) * rstd)
    return _with_vectors(grad, results, norm)


def activation_forward(x: Tensor, bias: Tensor | None, activation: Activation) -> Tensor:
    """activation(x + bias). A gated one has half as many columns as x."""
    return _activate(_biased(x, bias), activation).to(x.dtype)


def activation_backward(
    grad: Tensor, x: Tensor, bias: Tensor | None, activation: Activation, bias_sum: Tensor | None
) -> Tensor:
    """The gradient of x, whose rows are also added to `bias_sum`."""
    biased, grad, derivative = _biased(x, bias), grad.float(), _DERIVATIVES[activation.function]
    if activation.gated:
        gate, up = biased[..., 0::2], biased[..., 1::2]
        grads = derivative(grad * up, gate), grad * _FUNCTIONS[activation.function](gate)
        grad_x = torch.stack(grads, dim=-1).flatten(-2)
    else:
        grad_x = derivative(grad, biased)
    if bias_sum is not None:
        add_column_sums(bias_sum, grad_x)
    return grad_x.to(x.dtype)


def dropout_add_forward(
    x: Tensor, bias: Tensor | None, residual: Tensor | None, dropout: Dropout | None
) -> Tensor:
    """residual + dropout(x + bias) for x [sample, position, channel], in the residual's dtype."""
    y = _drop_hidden(_biased(x, bias), dropout)
    return y.to(x.dtype) if residual is None else (y + residual).to(residual.dtype)


def dropout_add_backward(
    grad: Tensor, dropout: Dropout | None, dtype: torch.dtype, bias_sum: Tensor | None
) -> Tensor:
    """The gradient of x, in x's `dtype`. It may be `grad` itself."""
    grad_x = _drop_hidden(grad.float(), dropout)
    if bias_sum is not None:
        add_column_sums(bias_sum, grad_x)
    return grad_x.to(dtype)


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
    """The result of `dropout_add_forward`, and then those of `norm_forward` on it."""
    summed = dropout_add_forward(x, x_bias, residual, dropout)
    return summed, *norm_forward(summed, weight, bias, eps, centre, plus_one)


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
    """The gradients of the residual and of x, which may be one tensor."""
    inputs = grad, grad_skip, summed, weight, mean, rstd
    grad_summed = norm_backward(*inputs, weight_sum, bias_sum, plus_one)
    return grad_summed, dropout_add_backward(grad_summed, dropout, dtype, x_bias_sum)


def softmax_forward(
    products: Tensor, options: AttentionOptions, first_query: int
) -> tuple[Tensor, Tensor]:
    """Attention probabilities before and after dropout. May overwrite `products`.

    `products` is [sample, head, query, key], for queries from `first_query` and keys from 0.
    The caller applies the soft cap to them, and its derivative after `softmax_backward`.
    """
    queries, keys = products.shape[-2:]
    query = torch.arange(first_query, first_query + queries, device=products.device).unsqueeze(1)
    key = torch.arange(keys, device=products.device)
    logits = products.float() * options.scale
    if options.alibi_slopes is not None:
        logits -= options.alibi_slopes.view(-1, 1, 1) * (query - key)
    hidden = key > query
    if options.window is not None:
        hidden |= key <= query - options.window
    if options.document_start is not None:
        start = options.document_start[:, None, first_query : first_query + queries, None]
        hidden = hidden | (key < start)
    probabilities = logits.masked_fill(hidden, -math.inf).softmax(-1)
    dropped = _drop(probabilities, options.dropout, options.first_head, first_query)
    return probabilities.to(products.dtype), dropped.to(products.dtype)


def softmax_backward(
    grad: Tensor, probabilities: Tensor, options: AttentionOptions, first_query: int
) -> tuple[Tensor, Tensor]:
    """The gradient of the products, and the dropped probabilities anew. May overwrite `grad`."""
    where = options.dropout, options.first_head, first_query
    weighted = _drop(grad.float(), *where) * probabilities
    grad_products = (weighted - probabilities * weighted.sum(-1, keepdim=True)) * options.scale
    return grad_products.to(grad.dtype), _drop(probabilities.float(), *where).to(grad.dtype)


def unpack_heads(
    qkv: Tensor,
    groups: int,
    channels: int,
    cos: Tensor | None,
    sin: Tensor | None,
    interleaved: bool = False,
) -> QKV:
    """Copy queries, keys and values out of the fused projection, and rotate the first two.

    The float32 tables are [position, n], and may be longer than needed. They turn the channel pairs
    (i, i + n), or if `interleaved` (2i, 2i + 1). Channels from 2n on pass through.
    """
    slots = qkv.unflatten(2, (groups, -1, channels))
    query, key, value = slots[:, :, :, :-2].flatten(2, 3), slots[:, :, :, -2], slots[:, :, :, -1]
    query, key = (_rotate(x, cos, sin, 1, interleaved) for x in (query, key))
    return query, key, value.contiguous()


def pack_heads(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    interleaved: bool = False,
) -> Tensor:
    """The inverse of `unpack_heads`, which is also its gradient. The inputs may be strided."""
    parts = *(_rotate(x, cos, sin, -1, interleaved) for x in (query, key)), value
    return torch.cat([x.unflatten(2, (key.shape[2], -1)) for x in parts], 3).flatten(2)


def decode_attention(
    qkv: Tensor,
    cache: Tensor,
    length: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    options: AttentionOptions,
    interleaved: bool = False,
) -> Tensor:
    """Attention for one new token a sample, whose key and value join the cache.

    `qkv` is the fused projection's [sample, 1, column]. `cache` is [key or value, sample, group,
    position, channel], and may hold anything from position `length` on, which is an int64 [1].
    What lies before the window is not read. The tables are those of `unpack_heads`.
    Gives [sample, 1, head * channel].
    """
    _, samples, groups, room, channels = cache.shape
    if cos is not None and sin is not None:
        cos, sin = cos[length], sin[length]
    query, key, value = unpack_heads(qkv, groups, channels, cos, sin, interleaved)
    cache.index_copy_(3, length, torch.stack([key, value]).transpose(2, 3))
    position = torch.arange(room, device=qkv.device)
    if options.window is not None and options.window < room:
        position = position[: options.window] + (length + 1 - options.window).clamp(min=0)
        cache = cache.index_select(3, position)
    start = 0 if options.document_start is None else options.document_start.view(-1, 1, 1, 1)
    hidden = (position > length) | (position < start).view(-1, 1, 1, len(position))
    keys, values = cache.masked_fill(hidden.mT, 0).float()
    logits = query.reshape(samples, groups, -1, channels).float() @ keys.mT * options.scale
    logits = _capped(logits, options.soft_cap)
    if options.alibi_slopes is not None:
        logits -= options.alibi_slopes.view(groups, -1, 1) * (length - position)
    mixed = logits.masked_fill(hidden, -math.inf).softmax(-1) @ values
    return mixed.view(samples, 1, -1).to(qkv.dtype)


def log_sum_exp(logits: Tensor, columns: int, soft_cap: float | None = None) -> Tensor:
    """Each row's log-sum-exp over its first `columns`, in float32; -inf if there are none."""
    return _capped(logits[:, :columns].float(), soft_cap).logsumexp(-1)


def cross_entropy_backward(
    logits: Tensor,
    columns: int,
    lse: Tensor,
    targets: Tensor,
    grad: Tensor,
    z_loss: float = 0,
    soft_cap: float | None = None,
) -> None:
    """Overwrite logits with their gradient, if a row's loss is lse - logit[target] + z_loss * lse².

    A target outside [0, columns) is another rank's. Columns from `columns` on become zero.
    As in `log_sum_exp`, the logits are given before their soft cap.
    """
    column = torch.arange(logits.shape[1], device=logits.device)
    lse = lse.unsqueeze(1)
    is_target = column == targets.unsqueeze(1)
    error = (_capped(logits, soft_cap) - lse).exp() * (1 + 2 * z_loss * lse) - is_target.float()
    if soft_cap:
        error /= (logits.float() / soft_cap).cosh().square()
    logits.copy_(torch.where(column < columns, error * grad.unsqueeze(1), 0))


def sum_of_squares(*flats: Tensor) -> Tensor:
    """The float64 sum of the squares of flat tensors; not finite if any element is not."""
    return torch.stack([x.float().square().sum(dtype=torch.float64) for x in flats]).sum()


def adamw(
    master: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    rounded: Tensor | None,
    step: AdamStep,
) -> None:
    """Update flat float32 state in place, and write a 16-bit copy of the weights to `rounded`.

    An element's result does not depend on its place in the range, which ZeRO moves.
    """
    grad = grad.float() * step.grad_factor
    exp_avg.lerp_(grad, 1 - step.beta1)
    exp_avg_sq.mul_(step.beta2).addcmul_(grad, grad, value=1 - step.beta2)
    deviation = exp_avg_sq.sqrt() / math.sqrt(1 - step.beta2**step.number) + step.eps
    master.mul_(1 - step.lr * step.weight_decay)
    master.addcdiv_(exp_avg, deviation, value=-step.lr / (1 - step.beta1**step.number))
    if rounded is not None:
        rounded.copy_(master)


def _biased(x: Tensor, bias: Tensor | None) -> Tensor:
    return x.float() if bias is None else x.float() + bias


def _capped(x: Tensor, soft_cap: float | None) -> Tensor:
    return soft_cap * (x.float() / soft_cap).tanh() if soft_cap else x


def _gain(weight: Tensor, plus_one: bool) -> Tensor:
    return weight.float() + 1 if plus_one else weight


def _slots(qkv: Tensor, norm: QKNorm) -> list[Tensor]:
    return qkv.unflatten(-1, (norm.groups, -1, norm.channels)).split([norm.sharing, 1, 1], -2)


def _normed_vectors(qkv: Tensor, norm: QKNorm) -> list[Tensor]:
    """The queries and the keys in float32, each as [..., vector, column]."""
    parts = zip(_slots(qkv, norm), norm.widths, strict=False)
    return [x.flatten(-3).unflatten(-1, (-1, width)).float() for x, width in parts]


def _with_vectors(qkv: Tensor, vectors: Sequence[Tensor], norm: QKNorm) -> Tensor:
    """A copy of qkv in which these replace its `_normed_vectors`."""
    out = qkv.clone()
    for slots, x in zip(_slots(out, norm), vectors, strict=False):
        slots.copy_(x.reshape(slots.shape))
    return out


def _spread(x: Tensor, norm: QKNorm) -> tuple[Tensor, Tensor]:
    mean = x.mean(-1, keepdim=True) if norm.centre else torch.zeros_like(x[..., :1])
    return mean, (x - mean).square().mean(-1, keepdim=True)


def _standardised(
    qkv: Tensor, moments: Tensor | None, norm: QKNorm
) -> Iterator[tuple[Tensor, Tensor]]:
    """The queries before their gain, with their inverse deviation. Then the keys."""
    for part, x in enumerate(_normed_vectors(qkv, norm)):
        if moments is None:
            mean, variance = _spread(x, norm)
        else:
            mean, square = moments.narrow(-2, part, 1).split(1, -1)
            mean, variance = mean.float(), (square - mean * mean).clamp(min=0).float()
        rstd = (variance + norm.eps).rsqrt()
        yield (x - mean) * rstd, rstd


def _projections(scaled: Tensor, normed: Tensor) -> Tensor:
    return torch.stack([scaled.mean(-1), (scaled * normed).mean(-1)], -1)


def _activate(x: Tensor, activation: Activation) -> Tensor:
    function = _FUNCTIONS[activation.function]
    return function(x[..., 0::2]) * x[..., 1::2] if activation.gated else function(x)


def _rotate(
    x: Tensor, cos: Tensor | None, sin: Tensor | None, sign: int, interleaved: bool
) -> Tensor:
    if cos is None or sin is None:
        return x.contiguous()
    positions, pairs = x.shape[1], cos.shape[1]
    turned, rest = x.float().split([2 * pairs, x.shape[3] - 2 * pairs], dim=3)
    shape, axis = ((pairs, 2), 4) if interleaved else ((2, pairs), 3)
    first, second = turned.unflatten(3, shape).unbind(axis)
    cos, sin = cos[:positions, None], sign * sin[:positions, None]
    turned = torch.stack([first * cos - second * sin, second * cos + first * sin], axis)
    return torch.cat([turned.flatten(3), rest], 3).to(x.dtype)


def _drop_hidden(x: Tensor, dropout: Dropout | None) -> Tensor:
    return x if dropout is None else torch.where(hidden_keep_mask(dropout, x), x * dropout.gain, 0)


def _drop(x: Tensor, dropout: Dropout | None, first_head: int = 0, first_row: int = 0) -> Tensor:
    if dropout is None:
        return x
    return torch.where(keep_mask(dropout, x, first_head, first_row), x * dropout.gain, 0)
