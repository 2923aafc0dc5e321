"""Attention for one new token over a KV cache, against float64."""

import importlib
import math

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from megatron.kernels import AttentionOptions
from tests.kernels.compare import assert_rounded, capped, exact, randn


def turn(x, angles, interleaved):
    pairs = len(angles)
    if interleaved:
        neighbours = torch.complex(x[..., : 2 * pairs : 2], x[..., 1 : 2 * pairs : 2])
        turned = torch.view_as_real(neighbours * torch.exp(1j * angles)).flatten(-2)
        return torch.cat([turned, x[..., 2 * pairs :]], -1)
    turned = torch.complex(x[..., :pairs], x[..., pairs : 2 * pairs]) * torch.exp(1j * angles)
    return torch.cat([turned.real, turned.imag, x[..., 2 * pairs :]], -1)


def attend(query, keys, values, options, slope):
    distance = torch.arange(len(keys) - 1, -1, -1)
    scores = capped(keys @ query * options.scale, options.soft_cap)
    return (scores - slope * distance).softmax(0) @ values


def check(
    backend,
    dtype,
    starts,
    groups,
    sharing,
    channels,
    length,
    pairs=0,
    alibi=False,
    size=1,
    window=None,
    interleaved=False,
    soft_cap=None,
):
    """NaN fills the cache from the token on, and before its window."""
    (kernels, device), samples, room = backend, len(starts), length + 3
    heads = randn(samples, groups, sharing + 2, channels, dtype=dtype, scale=size)
    before = randn(2, samples, groups, room, channels, dtype=dtype, scale=size)
    edge = max(0, length + 1 - window) if window else 0
    before[:, :, :, :edge] = before[:, :, :, length:] = math.nan
    angles, slopes = randn(room, pairs).double(), torch.rand(groups, sharing) * alibi
    tables = [f(angles).float().to(device) if pairs else None for f in (torch.cos, torch.sin)]
    padding = torch.tensor(starts, dtype=torch.int32, device=device)[:, None]
    options = AttentionOptions(
        channels**-0.5,
        document_start=padding if any(starts) else None,
        alibi_slopes=slopes.flatten().to(device) if alibi else None,
        window=window,
        soft_cap=soft_cap,
    )
    qkv, cache = heads.view(samples, 1, -1).to(device, copy=True), before.to(device, copy=True)

    out = kernels.decode_attention(
        qkv, cache, torch.tensor([length], device=device), *tables, options, interleaved
    )

    turned = turn(exact(heads[:, :, :-1]), angles[length], interleaved)
    assert_rounded(cache[0, :, :, length], turned[:, :, -1])
    before[0, :, :, length], before[1, :, :, length] = cache[0, :, :, length], heads[:, :, -1]
    torch.testing.assert_close(cache.cpu(), before, rtol=0, atol=0, equal_nan=True)
    queries = turned[:, :, :-1].to(dtype).double()
    expected = [
        attend(query, *exact(before[:, row, group, start : length + 1]), options, slope)
        for row, start in enumerate(max(start, edge) for start in starts)
        for group in range(groups)
        for query, slope in zip(queries[row, group], slopes[group].double(), strict=True)
    ]
    assert_rounded(out, torch.cat(expected).view(samples, 1, -1), roundings=3)


def test_interleaved_pairs_in_part_of_a_head(backend, dtype):
    check(backend, dtype, [0], 1, 2, channels=21, length=5, pairs=7, interleaved=True)


@pytest.fixture
def few_programs(monkeypatch):
    """A split should take several steps, on a card too."""
    pytest.importorskip("triton")
    module = importlib.import_module("megatron.kernels.gpu.decode_attention")
    monkeypatch.setattr(module, "_PROGRAMS", 9)


@pytest.mark.parametrize(
    ("starts", "groups", "sharing", "channels", "pairs", "alibi"),
    [
        pytest.param([0, 131], 2, 4, 32, 16, False, id="grouped and rotary"),
        pytest.param([5, 300, 299], 2, 1, 21, 0, True, id="padded with ALiBi"),
        pytest.param([0], 1, 19, 80, 10, True, id="a large group"),
        pytest.param([7], 1, 2, 264, 4, False, id="a wide head"),
    ],
)
def test_matches_float64(
    backend, dtype, few_programs, starts, groups, sharing, channels, pairs, alibi
):
    check(backend, dtype, starts, groups, sharing, channels, 300, pairs, alibi)


@pytest.mark.parametrize(
    ("starts", "window"), [([0], 1), ([3, 120], 70), ([0], 150), ([0], 151), ([3], 2**40)]
)
def test_only_the_window_is_read(backend, few_programs, starts, window):
    check(backend, torch.float32, starts, 1, 2, 8, 150, pairs=2, alibi=True, window=window)


def test_products_beyond_the_range_of_fp16(backend):
    check(backend, torch.float16, [0], groups=1, sharing=2, channels=64, length=90, size=200)


@settings(
    max_examples=8, derandomize=True, suppress_health_check=[HealthCheck.function_scoped_fixture]
)
@given(st.data(), st.integers(0, 200))
def test_any_length_and_padding(backend, few_programs, data, length):
    starts = data.draw(st.lists(st.integers(0, length), min_size=1, max_size=3))
    check(backend, torch.float32, starts, 1, 2, 8, length, pairs=2, alibi=True)
