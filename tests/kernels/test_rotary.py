import pytest
import torch

from megatron.kernels import rotary_tables
from tests.kernels.compare import assert_rounded, exact, randn
from tests.kernels.test_attention import heads_of, split

LAYOUTS = {
    "contiguous": lambda x: x,
    "heads_first": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "channels_apart": lambda x: x.mT.contiguous().mT,
}


@pytest.mark.parametrize(
    ("channels", "turned", "layout"),
    [
        (2, 2, "contiguous"),
        (64, 64, "heads_first"),
        (45, 38, "channels_apart"),
        (5, 0, "contiguous"),
    ],
)
def test_unpacking_is_a_complex_product_and_packing_its_gradient(
    backend, dtype, channels, turned, layout
):
    kernels, device = backend
    fused = randn(2, 37, 2, 5, channels, dtype=dtype, device=device)
    rotary = heads_of(fused, turned).rotary
    tables = rotary_tables(rotary, 37, device) if rotary else (None, None)
    leaf = exact(fused).requires_grad_()
    expected = split(leaf, turned)
    apart = kernels.unpack_heads(fused.flatten(2), 2, channels, *tables)
    for actual, wanted in zip(apart, expected, strict=True):
        assert_rounded(actual, wanted)

    grads = [LAYOUTS[layout](randn(*x.shape, dtype=dtype, device=device)) for x in apart]
    torch.autograd.backward(expected, list(map(exact, grads)))
    assert_rounded(kernels.pack_heads(*grads, *tables), leaf.grad.flatten(2))


@pytest.mark.parametrize(("channels", "turned"), [(2, 2), (64, 64), (45, 38), (21, 6)])
def test_interleaved_pairs_are_neighbours(backend, dtype, channels, turned):
    kernels, device = backend
    fused = randn(2, 5, 2, 4, channels, dtype=dtype, device=device)
    angles, leaf = randn(5, turned // 2).double(), exact(fused).requires_grad_()
    rotation = angles.cos().float().to(device), angles.sin().float().to(device), True
    pairs = torch.complex(leaf[..., :turned:2], leaf[..., 1:turned:2])
    pairs = torch.view_as_real(pairs * torch.exp(1j * angles)[:, None, None])
    rotated = torch.cat([pairs.flatten(-2), leaf[..., turned:]], -1)
    expected = rotated[:, :, :, :2].flatten(2, 3), rotated[:, :, :, 2], leaf[:, :, :, 3]
    apart = kernels.unpack_heads(fused.flatten(2), 2, channels, *rotation)
    for actual, wanted in zip(apart, expected, strict=True):
        assert_rounded(actual, wanted)

    grads = [randn(*x.shape, dtype=dtype, device=device) for x in apart]
    torch.autograd.backward(expected, list(map(exact, grads)))
    assert_rounded(kernels.pack_heads(*grads, *rotation), leaf.grad.flatten(2))
