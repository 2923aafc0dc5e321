import math

import pytest
import torch

from megatron.kernels import AdamStep
from tests.kernels.compare import assert_rounded, exact, randn

STEP = AdamStep(1, lr=0.01, beta1=0.9, beta2=0.95, eps=1e-3, weight_decay=0.1, grad_factor=0.25)


@pytest.mark.parametrize("size", [1, 31, 70_001])
def test_sum_of_squares(backend, dtype, size):
    kernels, device = backend
    x = randn(size, dtype=dtype, device=device, scale=300)  # The squares overflow float16.
    total = kernels.sum_of_squares(x)
    assert (total.dtype, total.shape) == (torch.float64, ())
    assert total.item() == pytest.approx(exact(x).square().sum().item(), rel=2e-7)


def test_sum_of_squares_of_several_tensors(backend, dtype):
    kernels, device = backend
    flats = [randn(9001, device=device), randn(3, dtype=dtype, device=device, scale=50)]
    expected = sum(exact(x).square().sum().item() for x in flats)
    assert kernels.sum_of_squares(*flats, flats[0][:1] * 0).item() == pytest.approx(
        expected, rel=2e-7
    )


@pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan])
@pytest.mark.parametrize("place", [0, 100])
def test_sum_of_squares_reveals_overflow(backend, dtype, bad, place):
    kernels, device = backend
    x = randn(101, dtype=dtype, device=device)
    x[place] = bad
    assert not kernels.sum_of_squares(x).isfinite()


@pytest.mark.parametrize("size", [3, 4133])
def test_adamw_follows_torch(backend, dtype, size):
    kernels, device = backend
    master = randn(size, device=device)
    exp_avg, exp_avg_sq = torch.zeros_like(master), torch.zeros_like(master)
    rounded = None if dtype == torch.float32 else torch.empty_like(master, dtype=dtype)
    weight = exact(master)
    oracle = torch.optim.AdamW(
        [weight], STEP.lr, (STEP.beta1, STEP.beta2), STEP.eps, STEP.weight_decay
    )
    for number in range(1, 5):
        grad = randn(size, dtype=dtype, device=device)
        kernels.adamw(master, grad, exp_avg, exp_avg_sq, rounded, STEP._replace(number=number))
        weight.grad = exact(grad) * STEP.grad_factor
        oracle.step()
    assert_rounded(master, weight)
    assert_rounded(exp_avg, oracle.state[weight]["exp_avg"])
    assert_rounded(exp_avg_sq, oracle.state[weight]["exp_avg_sq"])
    if rounded is not None:
        assert torch.equal(rounded, master.to(dtype))


def test_adamw_gives_an_element_the_same_bits_in_any_shard(backend):
    kernels, device = backend
    whole = [randn(1000, device=device) for _ in range(3)] + [torch.rand(1000).to(device)]
    sharded = [tensor.clone() for tensor in whole]
    kernels.adamw(*whole, None, STEP)
    for shard in zip(*(tensor.split(37) for tensor in sharded), strict=True):
        kernels.adamw(*shard, None, STEP)
    assert all(map(torch.equal, whole, sharded))
