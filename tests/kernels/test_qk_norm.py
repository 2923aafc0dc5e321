"""The norms of queries and keys, against torch's own norms in float64."""

import pytest
import torch
import torch.nn.functional as F

from megatron.kernels import QKNorm, cpu, norm_queries_and_keys
from tests.kernels.compare import assert_rounded, assert_same_function, exact, randn

NORMS = {
    "heads": QKNorm(2, 3, 21, 1e-3, centre=True),
    "heads, rms, 1p": QKNorm(3, 1, 32, 1e-3, centre=False, plus_one=True),
    "wide, 1p": QKNorm(3, 2, 7, 1e-3, centre=True, plus_one=True, wide=True),
    "wide, rms": QKNorm(1, 2, 40, 1e-3, centre=False, wide=True),
}


def inputs_of(norm, tokens, **like):
    """The projection, both weights and both biases."""
    qkv = randn(1, tokens, norm.groups * (norm.sharing + 2) * norm.channels, **like)
    biases = [randn(width, **like) if norm.centre else None for width in norm.widths]
    return [qkv + 0.5, *(randn(width, **like) for width in norm.widths), *biases]


def ours(norm, all_reduce=None):
    return lambda qkv, *w: norm_queries_and_keys(qkv, w[:2], w[2:], norm, all_reduce)


def oracle(norm):
    def normed(x, weight, bias):
        rows, gain = x.reshape(-1, len(weight)), weight + norm.plus_one
        if norm.centre:
            return F.layer_norm(rows, gain.shape, gain, bias, norm.eps).view(x.shape)
        return F.rms_norm(rows, gain.shape, gain, norm.eps).view(x.shape)

    def function(qkv, q_weight, k_weight, q_bias, k_bias):
        x = qkv.unflatten(2, (norm.groups, norm.sharing + 2, norm.channels))
        query = normed(x[:, :, :, :-2], q_weight, q_bias)
        key = normed(x[:, :, :, -2:-1], k_weight, k_bias)
        return torch.cat([query, key, x[:, :, :, -1:]], 3).flatten(2)

    return function


@pytest.mark.parametrize("norm", NORMS.values(), ids=NORMS)
def test_values_and_gradients(device, dtype, norm):
    tokens = 67 if dtype == torch.float32 else 3
    inputs = inputs_of(norm, tokens, dtype=dtype, device=device)
    assert_same_function(ours(norm), oracle(norm), *inputs)


def on_two_ranks(norm, inputs, grad):
    """The output and the gradients, joined. Each round learns one more of the all-reduces."""
    half, sums = norm._replace(groups=norm.groups // 2, ranks=2), []
    for _ in range(3):
        results, sent = [], []

        def all_reduce(x, sums=sums, sent=sent):
            sent.append(x)
            return sums[(len(sent) - 1) % 2] if sums else x

        for rank in range(2):
            *own, its_grad = (
                x if x is None else x.chunk(2, -1)[rank].clone() for x in (*inputs, grad)
            )
            leaves = [x.requires_grad_() for x in own if x is not None]
            out = ours(half, all_reduce)(*own)
            results.append((out, *torch.autograd.grad(out, leaves, its_grad)))
        assert len(sent) == 4
        sums = [sent[0] + sent[2], sent[1] + sent[3]]
    return [torch.cat(each, -1) for each in zip(*results, strict=True)]


@pytest.mark.parametrize(("centre", "offset"), [(False, 0), (True, 0), (True, 1000)])
def test_ranks_share_a_wide_norm_with_one_all_reduce_each_way(device, centre, offset):
    """At the offset, a variance from float32 moments would be wrong by a tenth."""
    norm = QKNorm(4, 2, 5, 1e-3, centre, plus_one=centre, wide=True)
    inputs = inputs_of(norm, 3, device=device)
    inputs[0] += offset
    grad = torch.randn_like(inputs[0])
    whole = [x if x is None else exact(x).requires_grad_() for x in inputs]
    out = oracle(norm)(*whole)
    grads = torch.autograd.grad(out, [x for x in whole if x is not None], exact(grad))
    for actual, expected in zip(on_two_ranks(norm, inputs, grad), (out, *grads), strict=True):
        torch.testing.assert_close(exact(actual), expected, rtol=0, atol=1e-5 + 2e-6 * offset)


@pytest.mark.parametrize("trained", [(), (2, 3)], ids=["frozen", "some"])
def test_only_trained_weights_get_gradients_and_in_their_buffers(device, trained):
    norm = NORMS["heads"]
    inputs = inputs_of(norm, 3, device=device)
    whole, grad = [exact(x).requires_grad_() for x in inputs], torch.randn_like(inputs[0])
    oracle(norm)(*whole).backward(exact(grad))
    for place in trained:
        inputs[place].requires_grad_().main_grad = torch.ones_like(inputs[place])
    ours(norm)(inputs[0].requires_grad_(), *inputs[1:]).backward(grad)
    assert_rounded(inputs[0].grad, whole[0].grad)
    assert all(weight.grad is None for weight in inputs[1:])
    for place in trained:
        assert_rounded(inputs[place].main_grad, whole[place].grad + 1)


def test_cpp_is_not_given_a_gain_of_another_width():
    norm = NORMS["wide, rms"]
    qkv, q_weight, k_weight, *biases = inputs_of(norm, 3)
    with pytest.raises(ValueError, match=r"expected shape \(80,\)"):
        cpu.qk_norm_forward(qkv, k_weight, q_weight, *biases, None, norm)
