import pytest
import torch
import torch.nn.functional as F

from megatron.kernels import Dropout, bias_dropout_add_norm, norm_and_skip
from megatron.kernels.gradients import deferred_sums
from tests.kernels.compare import assert_rounded, assert_same_function, dropped, exact, randn

EPS = 1e-5


def check_norm(x, weight, bias, centre):
    def oracle(x, weight, bias):
        y = (F.layer_norm if centre else F.rms_norm)(x, weight.shape, weight, eps=EPS)
        return y if bias is None else y + bias, x + 0

    return assert_same_function(
        lambda *inputs: norm_and_skip(*inputs, EPS, centre=centre), oracle, x, weight, bias
    )


@pytest.mark.parametrize("shape", [(3, 5), (2, 37, 83), (3, 64), (2, 1031)], ids=str)
@pytest.mark.parametrize(("centre", "biased"), [(True, True), (True, False), (False, False)])
def test_norm_and_its_gradients(device, dtype, shape, centre, biased):
    x = randn(*shape, dtype=dtype, device=device) + 1
    weight, bias = (randn(shape[-1], dtype=dtype, device=device) for _ in range(2))
    check_norm(x, weight, bias if biased else None, centre)


def test_a_float32_stream_comes_out_in_the_weights_dtype(device, dtype):
    weight, bias = (randn(45, dtype=dtype, device=device) for _ in range(2))
    y, skip = check_norm(randn(7, 45, device=device), weight, bias, centre=True)
    assert (y.dtype, skip.dtype) == (dtype, torch.float32)


@pytest.mark.parametrize("dropout", [None, Dropout(0.3, 11, 5)], ids=["kept", "dropped"])
@pytest.mark.parametrize(("is_gpt", "wide_stream"), [(True, False), (True, True), (False, False)])
def test_the_residual_sum_and_the_norm_in_one_pass(device, dtype, dropout, is_gpt, wide_stream):
    x = randn(2, 37, 83, dtype=dtype, device=device)
    residual = randn(2, 37, 83, dtype=torch.float32 if wide_stream else dtype, device=device)
    weight = randn(83, dtype=dtype, device=device)
    x_bias, bias = (randn(83, dtype=dtype, device=device) if is_gpt else None for _ in range(2))

    def oracle(x, x_bias, residual, weight, bias):
        summed = residual + dropped((x + x_bias if is_gpt else x).unsqueeze(1), dropout).squeeze(1)
        y = (F.layer_norm if is_gpt else F.rms_norm)(summed, weight.shape, weight, eps=EPS)
        return y + bias if is_gpt else y, summed

    def fused(x, x_bias, residual, weight, bias):
        return bias_dropout_add_norm(x, x_bias, residual, dropout, weight, bias, EPS, centre=is_gpt)

    assert_same_function(fused, oracle, x, x_bias, residual, weight, bias, roundings=3)


@pytest.mark.parametrize("is_fused", [False, True], ids=["alone", "after a sum"])
def test_the_one_is_added_to_the_gain_in_float32(device, dtype, is_fused):
    """The bias cancels the first row's output but for the weight, which 1 + w would round."""
    x, zeros = randn(1, 3, 38, dtype=dtype, device=device), torch.zeros(1, 3, 38, device=device)
    x[0, 0, ::2], x[0, 0, 1::2] = 1, -1
    weight, bias = randn(38, dtype=dtype, device=device, scale=2e-3), -x[0, 0]

    def ours(x, weight, bias):
        if is_fused:
            return bias_dropout_add_norm(
                x, None, zeros.to(dtype), None, weight, bias, 0, plus_one=True
            )
        return norm_and_skip(x, weight, bias, 0, plus_one=True)

    def oracle(x, weight, bias):
        return F.layer_norm(x, weight.shape, 1 + weight, bias, eps=0), x + 0

    y, _ = assert_same_function(ours, oracle, x, weight, bias, roundings=3)
    torch.testing.assert_close(y[0, 0], weight * x[0, 0], atol=1e-6, rtol=0.01)


def test_a_large_mean_does_not_swamp_the_variance(backend):
    kernels, device = backend
    x = randn(4, 100, device=device) + 1000
    _, _, rstd = kernels.norm_forward(x, torch.ones(100, device=device), None, EPS, True)
    assert_rounded(rstd, (exact(x).var(-1, correction=0) + EPS).rsqrt())


def test_weight_gradients_add_to_the_flat_buffer(device, dtype):
    x, grad = randn(70, 19, dtype=dtype, device=device), randn(70, 19, dtype=dtype, device=device)
    weight, bias = (randn(19, dtype=dtype, device=device).requires_grad_() for _ in range(2))
    weight.main_grad, bias.main_grad = (torch.ones(19, device=device) for _ in range(2))
    norm_and_skip(x, weight, bias, EPS)[0].backward(grad)
    normed = F.layer_norm(exact(x), [19], eps=EPS)
    assert_rounded(weight.main_grad, 1 + (exact(grad) * normed).sum(0))
    assert_rounded(bias.main_grad, 1 + exact(grad).sum(0))
    assert weight.grad is None
    assert bias.grad is None


@pytest.mark.parametrize("shape", [(1, 1), (3, 23, 601), (2101, 3)], ids=str)
def test_column_sums(backend, dtype, shape):
    kernels, device = backend
    x, total = randn(*shape, dtype=dtype, device=device), randn(shape[-1], device=device)
    expected = exact(total) + exact(x).flatten(0, -2).sum(0)
    kernels.add_column_sums(total, x)
    assert_rounded(total, expected)


def test_deferred_column_sums_of_any_widths_and_with_a_total_twice(backend):
    kernels, device = backend
    xs = [randn(7 * n + 1, 60 * n + 1, device=device) for n in range(10)]
    totals = [randn(x.shape[1], device=device) for x in xs]
    expected = [exact(total) + exact(x).sum(0) for total, x in zip(totals, xs, strict=True)]
    expected[9] += exact(xs[9]).sum(0)
    with deferred_sums:
        for n in *range(10), 9:
            kernels.add_column_sums(totals[n], xs[n])
    for total, expectation in zip(totals, expected, strict=True):
        assert_rounded(total, expectation)
