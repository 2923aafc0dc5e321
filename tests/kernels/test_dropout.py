import pytest
import torch

from megatron.kernels import Dropout, bias_dropout_add, random_key
from megatron.kernels.philox import TokenShard, keep_mask
from tests.kernels.compare import assert_same_function, dropped, randn

DROPOUT = Dropout(0.3, random_key(1, "site"), first_sample=2**31 + 5)


def check_dropout(x, bias, residual, dropout):
    def oracle(x, bias, residual):
        y = dropped((x if bias is None else x + bias).unsqueeze(1), dropout).squeeze(1)
        return y if residual is None else y + residual

    return assert_same_function(
        lambda *inputs: bias_dropout_add(*inputs, dropout), oracle, x, bias, residual
    )


@pytest.mark.parametrize("dropout", [None, DROPOUT], ids=["kept", "dropped"])
@pytest.mark.parametrize(("biased", "added"), [(True, True), (True, False), (False, True)])
def test_bias_dropout_add_and_its_gradients(device, dtype, dropout, biased, added):
    x, residual = (randn(3, 23, 77, dtype=dtype, device=device) for _ in range(2))
    bias = randn(77, dtype=dtype, device=device)
    check_dropout(x, bias if biased else None, residual if added else None, dropout)


@pytest.mark.parametrize("dropout", [None, DROPOUT], ids=["kept", "dropped"])
def test_a_float32_stream_stays_float32(device, dtype, dropout):
    x, bias = randn(2, 5, 21, dtype=dtype, device=device), randn(21, dtype=dtype, device=device)
    (y,) = check_dropout(x, bias, randn(2, 5, 21, device=device), dropout)
    assert y.dtype == torch.float32


@pytest.mark.parametrize("columns", [1, 3, 64, 65, 1027])
@pytest.mark.parametrize("probability", [0.1, 0.9])
def test_masks_are_the_same_bits_in_every_backend(backend, columns, probability):
    kernels, device = backend
    ones = torch.ones(2, 5, columns, device=device)
    dropout = DROPOUT._replace(probability=probability)
    mask = keep_mask(dropout, ones.unsqueeze(1)).squeeze(1)
    assert torch.equal(kernels.dropout_add_forward(ones, None, None, dropout) != 0, mask)
    assert torch.equal(kernels.dropout_add_backward(ones, dropout, ones.dtype, None) != 0, mask)


@pytest.mark.parametrize(("ranks", "run"), [(2, 12), (2, 6), (4, 3)])
@pytest.mark.parametrize(("cp_rank", "cp_ranks"), [(0, 1), (0, 2), (1, 3)])
def test_a_ranks_tokens_get_the_masks_that_they_have_in_the_whole(
    backend, ranks, run, cp_rank, cp_ranks
):
    kernels, device = backend
    chunks = keep_mask(DROPOUT, torch.ones(3, 1, 8 * cp_ranks, 20)).view(3, -1, 4, 20)
    whole = (DROPOUT.gain * chunks[:, [cp_rank, -1 - cp_rank]]).to(device)
    ones = torch.ones(3, 8 // ranks, 20, device=device)
    for rank in range(ranks):
        own = [token for token in range(24) if token // run % ranks == rank]
        expected = whole.view(24, 20)[own].view_as(ones)
        dropout = DROPOUT._replace(shard=TokenShard(rank, ranks, run, cp_rank, cp_ranks))
        assert torch.equal(kernels.dropout_add_forward(ones, None, None, dropout), expected)
        assert torch.equal(kernels.dropout_add_backward(ones, dropout, ones.dtype, None), expected)
