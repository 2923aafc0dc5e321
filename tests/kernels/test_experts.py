"""Choosing experts, moving rows and the grouped products, on every backend."""

import itertools
import math
import random

import pytest
import torch

from megatron import kernels
from tests.kernels.compare import assert_rounded, assert_same_function, exact, randn

#: Rows of each expert. The first crosses tiles' edges, and the second is a decoding step's.
GROUPS = {"uneven": [0, 141, 1, 0, 0, 37, 0], "few": [2, 0, 0, 1, 9], "none": [0, 0]}


@pytest.fixture(autouse=True)
def fresh_memory_is_nan():
    """torch then fills what it allocates, so that an element that no kernel writes stands out."""
    torch._C._set_deterministic_algorithms(True, warn_only=False)
    yield
    torch._C._set_deterministic_algorithms(False, warn_only=False)


def ends_of(sizes, device="cpu"):
    return torch.tensor(list(itertools.accumulate(sizes)), dtype=torch.int32, device=device)


def owners(sizes):
    return torch.repeat_interleave(torch.tensor(sizes))


@pytest.mark.parametrize(("experts", "count"), [(1, 1), (5, 5), (16, 2), (67, 8)])
def test_top_k_takes_ties_by_index_and_nan_first(backend, experts, count):
    draw, odd = random.Random(experts), [math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0]
    pools = [odd, [math.nan], [-math.inf], [-2, -1, 1, 2], [draw.gauss() for _ in range(99)]]
    rows = [draw.choices(pool, k=experts) for pool in pools for _ in range(6)]
    best = backend[0].top_k(torch.tensor(rows, device=backend[1]).view(3, 10, -1), count)
    assert (best.shape, best.dtype) == ((3, 10, count), torch.int64)
    for row, found in zip(rows, best.flatten(0, 1).tolist(), strict=True):
        keys = [(0, 0) if math.isnan(score) else (1, -score) for score in row]
        assert found == sorted(range(experts), key=keys.__getitem__)[:count]


@pytest.mark.parametrize(("tokens", "top", "experts"), [(0, 1, 3), (1, 2, 9), (1500, 3, 5)])
def test_rows_are_sorted_by_expert_and_then_by_token(backend, tokens, top, experts):
    choices = torch.randint(experts, (tokens, top))
    choices[choices == 1] = 0
    places, ends = backend[0].sort_by_expert(choices.to(backend[1]), experts)
    flat = choices.flatten().tolist()
    order = sorted(range(len(flat)), key=flat.__getitem__)
    assert (places.shape, places.dtype, ends.dtype) == (choices.shape, torch.int32, torch.int32)
    assert places.flatten()[order].tolist() == list(range(len(flat)))
    assert ends.tolist() == [sum(each <= expert for each in flat) for expert in range(experts)]


@pytest.mark.parametrize(("tokens", "top", "columns"), [(0, 2, 8), (13, 1, 5), (7, 3, 531)])
def test_rows_go_to_their_places_and_back(device, dtype, tokens, top, columns):
    order = torch.randperm(tokens * top).view(tokens, top)
    places, sources = order.to(device, torch.int32), order.flatten().argsort() // top
    x, rows = (randn(n, columns, dtype=dtype, device=device) for n in (tokens, tokens * top))
    assert_same_function(lambda x: kernels.permute(x, places), lambda x: x[sources], x)
    assert_same_function(lambda y: kernels.unpermute(y, places), lambda y: y[order].sum(1), rows)
    assert_same_function(
        lambda y, weights: kernels.unpermute(y, places, weights),
        lambda y, weights: (y[order] * weights.unsqueeze(2)).sum(1),
        rows,
        randn(tokens, top, device=device),
    )


@pytest.mark.parametrize("groups", GROUPS)
@pytest.mark.parametrize(("inputs", "outputs", "biased"), [(37, 83, True), (72, 16, False)])
def test_each_expert_multiplies_its_own_rows(device, dtype, groups, inputs, outputs, biased):
    sizes, on = GROUPS[groups], {"dtype": dtype, "device": device}
    ends, owner = ends_of(sizes, device), owners(sizes)

    def oracle(x, weight, bias):
        y = torch.einsum("roi,ri->ro", weight[owner], x)
        return y if bias is None else y + bias[owner]

    assert_same_function(
        lambda *operands: kernels.grouped_linear(*operands, ends),
        oracle,
        randn(sum(sizes), inputs, **on),
        randn(len(sizes), outputs, inputs, **on),
        randn(len(sizes), outputs, **on) if biased else None,
    )


@pytest.mark.parametrize("bucket", [torch.float32, torch.float16], ids=["fp32", "fp16"])
def test_gradients_are_added_to_what_the_bucket_holds(backend, bucket):
    (kernels, device), sizes = backend, [70, 0, 3]
    grad, x = (randn(73, n, dtype=torch.float16, device=device) for n in (19, 35))
    total, sums = randn(3, 19, 35, dtype=bucket, device=device), randn(3, 19, device=device)
    products = exact(grad).unsqueeze(2) * exact(x).unsqueeze(1)
    expected = exact(total).index_add(0, owners(sizes), products)
    expected_sums = exact(sums).index_add(0, owners(sizes), exact(grad))
    kernels.add_grouped_weight_gradient(total, grad, x, ends_of(sizes, device))
    kernels.add_grouped_column_sums(sums, grad, ends_of(sizes, device))
    assert_rounded(total, expected)
    assert_rounded(sums, expected_sums)
