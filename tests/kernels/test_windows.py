"""What is particular to sliding windows. Tests of every mask have them among their `FEATURES`."""

import math

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from megatron.kernels import AttentionOptions
from megatron.kernels.attention.choice import SOFTMAX
from megatron.kernels.attention.tiled import TiledAttention
from tests.kernels.compare import assert_rounded, exact, randn
from tests.kernels.conftest import TRITON
from tests.kernels.test_attention import check_self_attention, exact_attention, make_options


@pytest.fixture(params=["C++", TRITON])
def tiled(request):
    """A tiled kernel, the positions in its tile, and its device."""
    if request.param == "C++":
        return TiledAttention(), 64, torch.device("cpu")
    _, device = request.getfixturevalue("triton_backend")
    from megatron.kernels.gpu.attention import TritonAttention, Walk

    walk = Walk(tile=32, step=16, warps=4, stages=1)
    return TritonAttention("Triton", (walk, walk, walk)), walk.tile, device


def both_passes(kernel, query, key, value, grad, options):
    kept = kernel.forward((query, key, value), options)
    return kept[0], *kernel.backward(grad, (query, key, value), kept, options, None)


@pytest.mark.filterwarnings("ignore:All-NaN slice")  # Triton's interpreter computes in NumPy.
@pytest.mark.parametrize("has_documents", [False, True], ids=["alone", "in a long document"])
def test_no_pass_reads_a_tile_outside_the_window(tiled, has_documents):
    """A kernel that only masked them would multiply their NaNs by zero, which gives NaN."""
    kernel, tile, device = tiled
    query, key, value, grad = randn(4, 1, 5 * tile, 1, 8, device=device)
    starts = torch.zeros(1, 5 * tile, dtype=torch.int32, device=device) if has_documents else None
    options = AttentionOptions(0.3, document_start=starts, window=tile + 1)
    leaves = [exact(x).requires_grad_() for x in (query, key, value)]
    out = exact_attention(*leaves, options)
    expected = out, *torch.autograd.grad(out, leaves, exact(grad))

    # A window of one more key would join the middle tile to both of these.
    key[:, :tile] = value[:, :tile] = query[:, -tile:] = grad[:, -tile:] = math.nan
    actual = both_passes(kernel, query, key, value, grad, options)
    for ours, theirs in zip(actual, expected, strict=True):
        assert_rounded(ours[:, 2 * tile : 3 * tile], theirs[:, 2 * tile : 3 * tile], roundings=4)


def test_a_window_of_the_whole_sequence_changes_no_bit(tiled):
    kernel, tile, device = tiled
    tensors, options = randn(4, 1, tile + 3, 1, 8, device=device), AttentionOptions(0.3)
    plain = both_passes(kernel, *tensors, options)
    for window in tile + 3, 2**40:
        windowed = both_passes(kernel, *tensors, options._replace(window=window))
        assert all(map(torch.equal, windowed, plain))


def test_a_window_of_one_gives_each_query_its_own_value(tiled):
    kernel, tile, device = tiled
    query, key, value = randn(3, 1, tile + 3, 1, 8, device=device)
    out, _ = kernel.forward((query, key, value), AttentionOptions(0.3, window=1))
    torch.testing.assert_close(out, value)


@settings(
    max_examples=5, derandomize=True, suppress_health_check=[HealthCheck.function_scoped_fixture]
)
@given(st.data(), st.sampled_from(["", "documents", "alibi"]))
def test_any_window_and_length(tiled, data, features):
    kernel, tile, device = tiled
    positions = data.draw(st.integers(tile + 1, 3 * tile))
    window = data.draw(st.integers(2, positions))
    torch.manual_seed(window)
    options = make_options(features, 1, 1, positions, device)._replace(window=window)
    check_self_attention(randn(1, positions, 1, 3, 8, device=device), options, kernel)


@pytest.mark.parametrize("kernel", [TiledAttention(), SOFTMAX], ids=["tiled", "softmax"])
def test_an_empty_window_is_refused(kernel):
    with pytest.raises(ValueError, match="at least the query's own key, got 0"):
        kernel.forward(tuple(randn(3, 1, 4, 1, 8)), AttentionOptions(1, window=0))
