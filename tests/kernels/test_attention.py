import math

import pytest
import torch

from megatron.kernels import AttentionOptions, Dropout, Heads, Rotary, random_key, self_attention
from megatron.kernels.attention.banded import BandedAttention
from tests.kernels.compare import (
    assert_rounded,
    assert_same_function,
    capped,
    dropped,
    exact,
    randn,
)

FEATURES = ["", "dropout", "documents", "alibi", "window", "dropout documents alibi window"]


def make_options(features, samples, heads, positions, device):
    options = AttentionOptions(scale=0.3, first_head=3)
    if "dropout" in features:
        options = options._replace(dropout=Dropout(0.2, random_key(5, "attention"), first_sample=9))
    if "documents" in features:
        starts = torch.arange(positions) * (torch.rand(samples, positions) < 0.04)
        options = options._replace(document_start=starts.cummax(1).values.to(device, torch.int32))
    if "alibi" in features:
        options = options._replace(alibi_slopes=0.5 ** torch.arange(1.0, heads + 1, device=device))
    if "window" in features:
        options = options._replace(window=positions // 4 + 2)
    if "cap" in features:
        options = options._replace(soft_cap=1.5)
    return options


def exact_probabilities(products, options, first_query=0):
    """Before and after dropout."""
    samples, _, queries, keys = products.shape
    bias = torch.full_like(products, -math.inf)
    slopes = 0 if options.alibi_slopes is None else exact(options.alibi_slopes).unsqueeze(1)
    starts = None if options.document_start is None else options.document_start.tolist()
    for sample in range(samples):
        for row, query in enumerate(range(first_query, first_query + queries)):
            seen = torch.arange(starts[sample][query] if starts else 0, min(query + 1, keys))
            seen = seen[query - seen < (options.window or math.inf)]
            bias[sample, :, row, seen] = slopes * (seen - query).double()
    probabilities = (capped(products * options.scale, options.soft_cap) + bias).softmax(-1)
    return probabilities, dropped(probabilities, options.dropout, options.first_head, first_query)


def exact_attention(query, key, value, options):
    group = torch.arange(query.shape[2]) // (query.shape[2] // key.shape[2])
    products = torch.einsum("bqhc,bkhc->bhqk", query, key[:, :, group])
    _, weights = exact_probabilities(products, options, key.shape[1] - query.shape[1])
    return torch.einsum("bhqk,bkhc->bqhc", weights, value[:, :, group])


def split(fused, turned=0):
    """Of [sample, position, group, the group's queries then its key and value, channel]."""
    query, key, value = fused.split([fused.shape[3] - 2, 1, 1], dim=3)
    return rotated(query.flatten(2, 3), turned), rotated(key.squeeze(3), turned), value.squeeze(3)


def rotated(x, turned):
    """As a complex product."""
    pairs = turned // 2
    frequency = 10000 ** (-torch.arange(pairs, dtype=torch.float64) / pairs)
    angle = torch.arange(x.shape[1]).view(-1, 1, 1) * frequency
    z = torch.complex(x[..., :pairs], x[..., pairs:turned]) * (1j * angle).exp()
    return torch.cat([z.real, z.imag, x[..., turned:]], -1)


def heads_of(fused, turned=0):
    _, _, groups, slots, channels = fused.shape
    return Heads(groups, slots - 2, channels, Rotary(turned, 10000.0) if turned else None)


def check_self_attention(fused, options, backend, turned=0, recomputes=False):
    heads = heads_of(fused, turned)
    assert_same_function(
        lambda fused: self_attention(fused.flatten(2), heads, options, backend, recomputes),
        lambda fused: exact_attention(*split(fused, turned), options).flatten(2),
        fused,
        roundings=7 if turned else 5,
    )


@pytest.mark.parametrize("features", FEATURES)
@pytest.mark.parametrize(
    ("first_query", "queries", "keys"), [(0, 1, 1), (0, 37, 37), (70, 19, 100)]
)
def test_softmax_and_its_gradient(backend, dtype, features, first_query, queries, keys):
    kernels, device = backend
    options = make_options(features, 2, 2, keys, device)
    products = randn(2, 2, queries, keys, dtype=dtype, device=device, scale=5)
    grad = randn(2, 2, queries, keys, dtype=dtype, device=device)
    leaf = exact(products).requires_grad_()
    expected, expected_dropped = exact_probabilities(leaf, options, first_query)
    expected_dropped.backward(exact(grad))

    probabilities, after_dropout = kernels.softmax_forward(products, options, first_query)
    assert_rounded(probabilities, expected)
    assert_rounded(after_dropout, expected_dropped)
    assert not probabilities.cpu()[expected == 0].any()

    grad_products, drawn_again = kernels.softmax_backward(grad, probabilities, options, first_query)
    assert_rounded(grad_products, leaf.grad, roundings=4)
    assert_rounded(drawn_again, expected_dropped, roundings=2)


def test_softmax_takes_huge_products_and_ignores_hidden_ones(backend):
    kernels, device = backend
    products, options = randn(1, 2, 21, 21, scale=1e4), AttentionOptions(scale=0.25)
    expected, _ = exact_probabilities(exact(products), options)
    products += torch.full((21, 21), math.nan).triu(1)
    assert_rounded(kernels.softmax_forward(products.to(device), options, 0)[0], expected)


@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_softmax_keeps_overflow_visible(backend, dtype, bad):
    kernels, device = backend
    products = randn(1, 1, 20, 20, dtype=dtype, device=device)
    products[0, 0, 18, 17] = bad
    probabilities, _ = kernels.softmax_forward(products, AttentionOptions(scale=1), 0)
    assert probabilities[0, 0].isnan().any(-1).tolist() == [row == 18 for row in range(20)]


@pytest.mark.parametrize("features", [FEATURES[0], FEATURES[-1]])
@pytest.mark.parametrize(("samples", "groups", "sharing"), [(1, 3, 1), (2, 2, 2), (2, 1, 3)])
def test_attention_and_its_gradients(device, dtype, features, samples, groups, sharing):
    options = make_options(features, samples, groups * sharing, 41, device)
    fused = randn(samples, 41, groups, sharing + 2, 10, dtype=dtype, device=device)
    check_self_attention(fused, options, "softmax")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=["fp32", "fp16"])
@pytest.mark.parametrize(("groups", "sharing"), [(1, 1), (2, 2)])
def test_attention_in_bands_and_its_gradients(device, dtype, groups, sharing):
    options = make_options(f"cap {FEATURES[-1]}", groups, groups * sharing, 23, device)
    fused = randn(groups, 23, groups, sharing + 2, 10, dtype=dtype, device=device)
    check_self_attention(fused, options, BandedAttention(band=9))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def test_scores_are_float32(device, dtype):
    """Each q.k is beyond fp16's range, and they differ by less than bf16's last place."""
    fused = randn(1, 9, 1, 3, 8, dtype=dtype, device=device)
    fused[:, :, :, :2, 0] = 300
    options = AttentionOptions(0.5)
    out = self_attention(fused.flatten(2), Heads(1, 1, 8), options, "softmax")
    expected = exact_attention(*split(exact(fused)), options).flatten(2)
    torch.testing.assert_close(exact(out), expected, atol=0.03, rtol=0)
