"""The norm of queries and keys, where they lie in the fused projection."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from megatron.kernels.reference.column_sums import add_column_sums
from megatron.kernels.reference.elementwise import gain_of, with_bias
from megatron.kernels.specs import QKNorm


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
    query = with_bias(query * gain_of(q_weight, norm.plus_one), q_bias)
    key = with_bias(key * gain_of(k_weight, norm.plus_one), k_bias)
    return _with_vectors(qkv, (query, key), norm)


def qk_norm_projections(
    grad: Tensor, qkv: Tensor, q_weight: Tensor, k_weight: Tensor, moments: Tensor, norm: QKNorm
) -> Tensor:
    """This rank's share of the two means that each wide vector's gradient needs, like `moments`."""
    grads, parts = _normed_vectors(grad, norm), _standardised(qkv, moments, norm)
    means = [
        _projections(dy * gain_of(weight, norm.plus_one), normed)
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
        scaled = grads[part] * gain_of((q_weight, k_weight)[part], norm.plus_one)
        shared = None if projections is None else projections.narrow(-2, part, 1)
        shift, along = (_projections(scaled, normed) if shared is None else shared).split(1, -1)
        results.append((scaled - shift * norm.centre - normed * along) * rstd)
    return _with_vectors(grad, results, norm)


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
