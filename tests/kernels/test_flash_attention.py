"""Attention without the matrix of scores: our tiled kernels, and on a GPU, torch's."""

import pytest
import torch

from megatron.kernels import AttentionOptions, Heads, self_attention
from tests.kernels.compare import randn
from tests.kernels.conftest import TRITON
from tests.kernels.test_attention import FEATURES, check_self_attention, heads_of, make_options

in_triton = pytest.mark.parametrize("backend", [TRITON], indirect=True)


@pytest.fixture
def kernel(device, dtype):
    """As a card would take it, or else an H100."""
    from megatron.kernels.gpu.attention import triton_kernels

    major = torch.cuda.get_device_capability()[0] if device.type == "cuda" else 9
    return lambda channels, number=0: triton_kernels(major, dtype, channels)[number]


def output_and_gradient(fused, options, recomputes=False):
    qkv = fused.flatten(2).requires_grad_()
    out = self_attention(qkv, heads_of(fused), options, "auto", recomputes)
    return out, *torch.autograd.grad(out, qkv, out.detach())


@in_triton
@pytest.mark.parametrize("features", FEATURES)
def test_each_mask_across_tiles(kernel, device, dtype, features):
    positions = 70 if dtype == torch.float32 else 134
    fused = randn(1, positions, 1, 3, 24, dtype=dtype, device=device)
    check_self_attention(fused, make_options(features, 1, 1, positions, device), kernel(24))


@in_triton
@pytest.mark.parametrize(
    ("positions", "groups", "sharing", "channels"), [(1, 2, 2, 5), (19, 1, 2, 80), (19, 2, 1, 16)]
)
def test_samples_and_shared_heads(kernel, device, dtype, positions, groups, sharing, channels):
    fused = randn(2, positions, groups, sharing + 2, channels, dtype=dtype, device=device)
    options = make_options(FEATURES[-1], 2, groups * sharing, positions, device)
    check_self_attention(fused, options._replace(scale=channels**-0.5), kernel(channels))


@in_triton
@pytest.mark.parametrize("dtype", [torch.float16], ids=["fp16"])
def test_the_other_tiles(kernel, device, dtype):
    fused = randn(1, 150, 1, 3, 72, dtype=dtype, device=device)
    options = make_options(FEATURES[-1], 1, 1, 150, device)._replace(scale=72**-0.5)
    check_self_attention(fused, options, kernel(72, -1), turned=16)


@in_triton
@pytest.mark.parametrize("features", ["", f"cap {FEATURES[-1]}"])
def test_fewer_keys_than_a_step_as_for_wide_heads_on_turing(device, features):
    from megatron.kernels.gpu.attention import triton_kernels

    (kernel,) = triton_kernels(7, torch.float32, 256)
    fused = randn(1, 37, 1, 3, 8, device=device)
    check_self_attention(fused, make_options(features, 1, 1, 37, device), kernel)


@pytest.mark.gpu
@pytest.mark.parametrize("features", ["", "window", "cap", FEATURES[-1], f"cap {FEATURES[-1]}"])
@pytest.mark.parametrize(
    ("sharing", "channels"), [(1, 64), (2, 128), (1, 20), (1, 96), (2, 256), (1, 264)]
)
def test_whichever_kernel_is_chosen(dtype, features, sharing, channels):
    fused = randn(2, 333, 2, sharing + 2, channels, dtype=dtype, device="cuda")
    options = make_options(features, 2, 2 * sharing, 333, "cuda")._replace(scale=channels**-0.5)
    check_self_attention(fused, options, "auto")


@pytest.mark.gpu
def test_a_document_longer_than_the_search_for_its_end():
    starts = torch.tensor([[0] * 1500 + [1500] * 700], dtype=torch.int32, device="cuda")
    fused = randn(1, 2200, 1, 3, 64, dtype=torch.float16, device="cuda")
    check_self_attention(fused, AttentionOptions(0.125, document_start=starts), "auto")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def test_dropout_drops_its_share_and_backward_sees_the_same_mask(dtype):
    """With even scores and the identity for values, the output is the mask."""
    fused = torch.zeros(8, 128, 4, 3, 128, dtype=dtype, device="cuda")
    fused[:, :, :, 2] = torch.eye(128, dtype=dtype, device="cuda")[:, None]
    options, identity = make_options("dropout", 8, 4, 128, "cuda"), fused[:, :, :, 2].clone()
    weights = self_attention(fused.requires_grad_().flatten(2), Heads(4, 1, 128), options)
    weights = weights.view_as(identity)
    weights.backward(identity)
    kept = weights.count_nonzero().item() / (8 * 4 * 128 * 129 / 2)
    assert kept == pytest.approx(1 - options.dropout.probability, abs=0.006)
    assert weights.float().sum(-1).mean().item() == pytest.approx(1, abs=0.01)
    torch.testing.assert_close(fused.grad[:, :, :, 2], weights.transpose(1, 3), rtol=0.02, atol=0)


@pytest.mark.gpu
def test_recomputation_repeats_the_masks_and_leaves_the_generator_alone(dtype):
    fused = randn(2, 256, 2, 3, 64, dtype=dtype, device="cuda")
    options, state = make_options("dropout", 2, 2, 256, "cuda"), torch.cuda.get_rng_state()
    out, grad = output_and_gradient(fused, options)
    out_again, grad_again = output_and_gradient(fused, options, recomputes=True)
    assert torch.equal(out, out_again)
    assert (grad - grad_again).float().norm() < 1e-3 * grad.float().norm()
    assert torch.equal(state, torch.cuda.get_rng_state())
    later = options._replace(dropout=options.dropout._replace(first_sample=11))
    for elsewhere in later, options._replace(first_head=5):
        assert not torch.equal(out, output_and_gradient(fused, elsewhere)[0])


@pytest.mark.gpu
@pytest.mark.parametrize("features", ["", "dropout"])
def test_deterministic_algorithms_repeat_every_bit(dtype, features):
    fused = randn(4, 2048, 4, 4, 64, dtype=dtype, device="cuda")
    options = make_options(features, 4, 8, 2048, "cuda")
    torch.use_deterministic_algorithms(True)
    try:
        first, *others = (output_and_gradient(fused, options) for _ in range(4))
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(all(map(torch.equal, first, other)) for other in others)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode is a prototype")
@pytest.mark.parametrize("features", ["", "dropout", "window", "cap window", FEATURES[-1]])
def test_memory_is_linear_and_the_host_never_waits(dtype, features):
    fused = randn(1, 16384, 2, 3, 64, dtype=dtype, device="cuda")
    options = make_options(features, 1, 2, 16384, "cuda")
    output_and_gradient(fused, options)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.cuda.set_sync_debug_mode("error")
    try:
        output_and_gradient(fused, options)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.max_memory_allocated() - before < 5 * fused.nbytes
