import pytest
import torch
import torch.nn.functional as F

from tests.kernels.compare import assert_rounded, exact, randn


@pytest.mark.parametrize(("words", "columns"), [(1, 7), (6, 520), (50, 24)])
def test_rows_are_added_as_autograd_does(backend, dtype, words, columns):
    kernels, device = backend
    ids = (words ** torch.rand(45)).long() - 1  # The first id takes several tiles.
    total, grad = (
        randn(words, columns, device=device),
        randn(45, columns, dtype=dtype, device=device),
    )
    table = exact(total).requires_grad_()
    F.embedding(ids, table).backward(exact(grad))
    kernels.add_rows(total, ids.to(device), grad)
    assert_rounded(total, table + table.grad)


def test_triton_rounds_a_16_bit_total_once(triton_backend):
    kernels, device = triton_backend
    total = torch.full((2, 8), 2048, dtype=torch.float16, device=device)
    kernels.add_rows(total, torch.ones(40, dtype=torch.int64, device=device), total.new_ones(40, 8))
    assert total.tolist() == [[2048] * 8, [2088] * 8]
