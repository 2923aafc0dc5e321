"""What only the experts' C++ kernels have: threads, blocks, traces and checks of indexes."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode

from megatron.kernels import cpu, matmul, reference
from tests.kernels.compare import assert_rounded, exact, randn
from tests.kernels.test_experts import ends_of


def run_layer(kernels, scores, x, weight, bias):
    places, ends = kernels.sort_by_expert(kernels.top_k(scores, 2), len(weight))
    rows, weights = kernels.spread_rows(x, places), scores[:, :2].contiguous()
    y = kernels.grouped_project(rows, weight, bias, ends)
    out = kernels.sum_rows(y, places, weights)
    grad, of_weights = kernels.sum_rows_backward(out, y, places, weights)
    total, sums = weight.clone(), weight[..., 0].contiguous()
    kernels.add_grouped_weight_gradient(total, grad, rows, ends)
    kernels.add_grouped_column_sums(sums, grad, ends)
    return out, of_weights, total, sums, kernels.grouped_matmul(grad, weight, ends)


def layer(tokens, inputs=131, outputs=203, dtype=torch.float32):
    shapes = (tokens, inputs), (9, outputs, inputs), (9, outputs)
    scores = randn(tokens, 9) + torch.tensor([0, 3, -9, 0, 0, 1, 0, 0, -9])
    return scores, *(randn(*shape, dtype=dtype, scale=0.1) for shape in shapes)


@pytest.mark.parametrize("tokens", [5, 150])
def test_the_thread_count_changes_no_bit(each_set, dtype, tokens):
    inputs = layer(tokens, dtype=dtype)
    alone = run_layer(cpu, *inputs)
    for threads in 2, 7:
        torch.set_num_threads(threads)
        torch.testing.assert_close(run_layer(cpu, *inputs), alone, rtol=0, atol=0)


def test_a_row_does_not_depend_on_the_others(each_set):
    scores, x, weight, bias = layer(150)
    together, *_ = run_layer(cpu, scores, x, weight, bias)
    alone, *_ = run_layer(cpu, scores[:40], x[:40], weight, bias)
    assert torch.equal(alone, together[:40])


@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16])
def test_a_16_bit_product_of_many_blocks_is_rounded_once(narrow):
    shapes = (530, 520), (1, 525, 520), (1, 525)
    x, weight, bias = (randn(*shape, dtype=narrow) for shape in shapes)
    y = cpu.grouped_project(x, weight, bias, ends_of([530]))
    assert_rounded(y, exact(x) @ exact(weight[0]).T + exact(bias))


def test_large_groups_go_to_torch_where_its_products_are_faster(monkeypatch):
    calls = mock.Mock(wraps=F.grouped_mm)
    monkeypatch.setattr(F, "grouped_mm", calls)
    monkeypatch.setattr(matmul, "_gemm_is_faster", lambda: False)
    inputs = *layer(300, 32, 48)[:3], None
    ours = run_layer(cpu, *inputs)
    assert calls.call_count == 2
    torch.testing.assert_close(ours, run_layer(reference, *inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("tokens", [5, 300])
def test_traced_tensors_get_their_outputs_without_a_launch(monkeypatch, tokens):
    monkeypatch.setattr(matmul, "_gemm_is_faster", lambda: False)

    def forms(device):
        inputs = (x.to(device) for x in layer(tokens, 8, 12)[:3])
        return [(result.shape, result.dtype) for result in run_layer(cpu, *inputs, None)]

    real = forms("cpu")
    assert forms("meta") == real
    with FakeTensorMode():
        assert forms("cpu") == real


@pytest.mark.parametrize("ends", [[-1, 40], [30, 20], [20, 39], [20, 41], [41, 40]])
def test_ends_that_do_not_share_out_the_rows_are_refused(ends):
    x, weight, ends = torch.ones(40, 4), torch.ones(2, 4, 4), torch.tensor(ends).int()
    for call in (
        lambda: cpu.grouped_project(x, weight, None, ends),
        lambda: cpu.grouped_project(x[:3], weight, None, ends),
        lambda: cpu.grouped_matmul(x, weight, ends),
        lambda: cpu.add_grouped_weight_gradient(weight, x, x, ends),
        lambda: cpu.add_grouped_column_sums(weight[0, :2], x, ends),
    ):
        with pytest.raises(ValueError, match="do not rise from 0 to the number of rows"):
            call()


@pytest.mark.parametrize("index", [-1, 2])
def test_an_index_outside_its_range_is_refused(index):
    x, places = torch.ones(2, 1), torch.tensor([[0], [index]], dtype=torch.int32)
    for call in (
        lambda: cpu.spread_rows(x, places),
        lambda: cpu.sum_rows(x, places, None),
        lambda: cpu.sum_rows_backward(x, x, places, x),
    ):
        with pytest.raises(ValueError, match="not one of the rows"):
            call()
    with pytest.raises(ValueError, match="no such expert"):
        cpu.sort_by_expert(places.long(), 2)
    with pytest.raises(ValueError, match=f"cannot choose {index} of 1"):
        cpu.top_k(x, index)
