"""What is particular to the experts' Triton kernels: each card's tiles, bounds, size and graphs."""

import importlib

import pytest
import torch

from megatron.kernels import reference
from megatron.kernels.check import Call, compare, relative_error
from megatron.kernels.graphs import GraphCapturer
from tests.kernels.compare import randn
from tests.kernels.conftest import TRITON
from tests.kernels.cpu.test_experts import run_layer
from tests.kernels.test_experts import ends_of

pytestmark = pytest.mark.parametrize("backend", [TRITON], indirect=True)


@pytest.mark.slow
@pytest.mark.parametrize("generation", [8, 9])
def test_the_tiles_of_tensor_cores_give_the_same_products(backend, monkeypatch, generation):
    gpu, device = backend
    if device.type == "cuda":
        pytest.skip("a card runs its own tiles in every test")
    grouped = importlib.import_module("megatron.kernels.gpu.grouped")
    monkeypatch.setattr(grouped, "generation", lambda device: generation)
    shapes = (170, 136), (3, 264, 136), (3, 264)
    inputs = randn(170, 3), *(randn(*shape, dtype=torch.float16, scale=0.1) for shape in shapes)
    for ours, expected in zip(run_layer(gpu, *inputs), run_layer(reference, *inputs), strict=True):
        assert relative_error(ours, expected) < 1e-2


def test_bad_ends_and_places_reach_nothing_outside_the_rows(backend):
    gpu, device = backend
    rows = torch.full((9, 16), torch.nan, device=device)[3:6].fill_(1)
    places = torch.tensor([[-1, 3, 1]], dtype=torch.int32, device=device)
    assert gpu.sum_rows(rows, places, None).tolist() == [[1] * 16]
    total, ends = rows.new_zeros(2, 16, 16), torch.tensor([-2, 5], device=device).int()
    gpu.add_grouped_weight_gradient(total, rows, rows, ends)
    assert total.sum((1, 2)).tolist() == [0, 3 * 256]


def layer(dtype, tokens=2048, experts=64):
    on = {"dtype": dtype, "device": "cuda"}
    scores = randn(tokens, experts, device="cuda") + 2 * randn(experts, device="cuda")
    return scores, randn(tokens, 1024, **on), randn(experts, 768, 1024, scale=0.03, **on), None


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_a_real_layer_never_waits_for_the_host_and_repeats_its_bits(backend, dtype):
    inputs = layer(dtype)
    first = run_layer(backend[0], *inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        again = run_layer(backend[0], *inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(again, first, rtol=0, atol=0)
    for ours, expected in zip(first, run_layer(reference, *inputs), strict=True):
        assert relative_error(ours, expected) < max(1e-3, 16 * torch.finfo(dtype).eps)


@pytest.mark.gpu
def test_a_graph_follows_a_routing_that_it_has_not_seen(backend, dtype):
    (gpu, device), inputs = backend, layer(dtype)
    run_layer(gpu, *inputs)
    graph, replayed = GraphCapturer(device).capture(lambda: run_layer(gpu, *inputs))
    inputs[0][:, 7] += 9
    graph.replay()
    torch.testing.assert_close(replayed, run_layer(gpu, *inputs), rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "experts"), [(2**19 + 64, 1), (64, 130)], ids=["rows", "weights"])
def test_offsets_pass_two_to_the_31(backend, rows, experts):
    gpu, device = backend
    if torch.cuda.mem_get_info()[0] < 16 << 30:
        pytest.skip("needs 16 GiB")
    x, weight = (
        torch.randn(shape, dtype=torch.float16, device=device)
        for shape in [(rows, 4096), (experts, 4096, 4096)]
    )
    y = gpu.grouped_project(x, weight, None, ends_of([0] * (experts - 1) + [rows], device))
    assert relative_error(y[-64:], x[-64:].float() @ weight[-1].float().T) < 1e-2


@pytest.mark.gpu
def test_products_in_tf32_pass_the_check_at_the_start(backend):
    device, (_, x, weight, _) = backend[1], layer(torch.float32, experts=2)
    call = Call("grouped_project", (x, weight, None, ends_of([48, 2000], device)), {})
    torch.set_float32_matmul_precision("high")
    try:
        assert compare([call], device)[call.name].fault is None
    finally:
        torch.set_float32_matmul_precision("highest")
