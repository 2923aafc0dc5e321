import math

import pytest
import torch

from tests.kernels.compare import assert_rounded, capped, exact, randn


@pytest.mark.parametrize(
    ("width", "columns", "z_loss", "cap"),
    [
        (3, 2, 0, None),
        (64, 64, 0, None),
        (131, 101, 0, None),
        (131, 101, 0.03, None),
        (5003, 5001, 0, None),
        (64, 64, 0, 30),
        (131, 101, 0.03, 2.5),
    ],
)
def test_cross_entropy_and_its_gradient(backend, dtype, width, columns, z_loss, cap):
    kernels, device = backend
    logits, grad = randn(7, width, dtype=dtype, device=device, scale=3), randn(7, device=device)
    logits[:, columns:] = math.nan
    # The last four belong to other ranks.
    targets = [0, columns - 1, columns // 2, -1, columns, width + 5, 2**32]
    leaf = exact(logits).requires_grad_()
    real = capped(leaf[:, :columns], cap)
    expected = real.exp().sum(-1).log()
    picked = [real[row, t] if 0 <= t < columns else 0 for row, t in enumerate(targets)]
    rows = zip(exact(grad), expected, picked, strict=True)
    sum(g * (e - p + z_loss * e**2) for g, e, p in rows).backward()

    lse = kernels.log_sum_exp(logits, columns, cap)
    assert lse.dtype == torch.float32
    assert_rounded(lse, expected)
    targets = torch.tensor(targets, device=device)
    kernels.cross_entropy_backward(logits, columns, lse, targets, grad, z_loss, cap)
    assert_rounded(logits, leaf.grad)


@pytest.mark.parametrize("cap", [None, 30])
def test_a_shard_of_nothing_but_padding(backend, cap):
    kernels, device = backend
    logits, ones = randn(3, 8, device=device), torch.ones(3, device=device)
    assert kernels.log_sum_exp(logits, 0, cap).tolist() == [-math.inf] * 3
    kernels.cross_entropy_backward(logits, 0, ones, ones.long(), ones, 0, cap)
    assert not logits.any()


def test_extreme_logits(backend):
    kernels, device = backend
    rows = [[1e4, 1e4], [-1e4, -1e4], [-math.inf, 2], [math.inf, 0], [math.nan, 0]]
    totals = kernels.log_sum_exp(torch.tensor(rows, device=device), 2).tolist()
    assert totals[:3] == pytest.approx([1e4 + math.log(2), -1e4 + math.log(2), 2], rel=2e-7)
    assert not any(map(math.isfinite, totals[3:]))


def test_many_unlikely_tokens_still_count(backend):
    kernels, device = backend
    logits = torch.full((1, 50_000), -17.0, device=device)
    logits[0, 0] = 0
    expected = math.log1p(49_999 * math.exp(-17))
    assert kernels.log_sum_exp(logits, 50_000).item() == pytest.approx(expected, abs=3e-6)
