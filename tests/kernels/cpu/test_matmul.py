import itertools
import math

import pytest
import torch
from torch._subclasses import FakeTensorMode

from megatron.kernels import matmul
from megatron.kernels.gemm import batched_gemm, gemm, project_few_rows
from tests.kernels.compare import assert_rounded, assert_same_function, exact, randn

LAYOUTS = {
    "rows": lambda x: x,
    "columns": lambda x: x.T.contiguous().T,
    "sliced": lambda x: torch.cat([x, x], 1)[:, : x.shape[1]],
    "scattered": lambda x: torch.stack([x, x], 2)[:, :, 0],
}


@pytest.fixture(params=["ours", "torch"])
def each_library(request, monkeypatch):
    monkeypatch.setattr(matmul, "_gemm_is_faster", lambda: request.param == "ours")


def product(a, b, addend=None):
    return gemm(torch.full((a.shape[0], b.shape[1]), math.nan), a, b, addend)


def test_every_shape_of_tile(each_set):
    for rows in range(1, 8):
        for columns in 1, 4, 8, 16, 31, 32, 48, 64, 65:
            a, b = randn(rows, 5), randn(5, columns)
            assert_rounded(product(a, b), exact(a) @ exact(b))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("rows", "columns", "depth"), [(1, 1, 1), (7, 1, 20), (101, 1603, 1031), (251, 531, 518)]
)
def test_any_layout_across_the_edges_of_blocks(each_set, dtype, layout, rows, columns, depth):
    a, b = randn(rows, depth, dtype=dtype), randn(depth, columns, dtype=dtype)
    expected, bias, arrange = exact(a) @ exact(b), randn(columns), LAYOUTS[layout]
    total = product(arrange(a), b, bias)
    assert_rounded(total, expected + exact(bias))
    assert_rounded(gemm(total, a, arrange(b), total), 2 * expected + exact(bias))


@pytest.mark.parametrize(("rows", "columns", "depth"), [(0, 3, 4), (2, 0, 4), (2, 3, 0)])
def test_empty_operands(rows, columns, depth):
    a, b, bias = randn(rows, depth), randn(depth, columns), randn(columns)
    assert torch.equal(product(a, b), torch.zeros(rows, columns))
    assert torch.equal(product(a, b, bias), bias.expand(rows, columns))


@pytest.mark.parametrize("threads", [2, 3, 4])
@pytest.mark.parametrize(("rows", "columns"), [(203, 37), (13, 500), (150, 250)])
def test_neither_threads_nor_other_rows_change_a_bit(each_set, dtype, threads, rows, columns):
    a, b = randn(rows, 700, dtype=dtype), randn(700, columns, dtype=dtype)
    alone = product(a, b)
    assert torch.equal(product(a[5:9], b[:, 3:]), alone[5:9, 3:])
    torch.set_num_threads(threads)
    assert torch.equal(product(a, b), alone)


@pytest.mark.parametrize(
    ("tokens", "outputs", "inputs"), [(1, 5, 3), (2, 48, 64), (3, 49, 65), (523, 251, 531)]
)
def test_a_bfloat16_weight_gradient_is_summed_in_float32(each_set, tokens, outputs, inputs):
    """With AVX-512 BF16 it takes two tokens at a time. What lies round the operands is NaN."""
    around = torch.full((tokens + 1, outputs + inputs + 2), math.nan, dtype=torch.bfloat16)
    grad = around[:-1, :outputs].copy_(randn(tokens, outputs))
    x = around[:-1, outputs + 1 : -1].copy_(randn(tokens, inputs))
    before, totals = randn(outputs, inputs), []
    for threads in 1, 2, 5:
        torch.set_num_threads(threads)
        total = before.clone()
        totals.append(gemm(total, grad, x, total, transposes_a=True))
    assert_rounded(totals[0], exact(before) + exact(grad).T @ exact(x))
    assert all(torch.equal(total, totals[0]) for total in totals)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: gemm(x, x, x[:5]), r"shape \(6, 6\), got \(5, 6\)"),
        (lambda x: gemm(x[:5], x, x), r"shape \(6, 6\), got \(5, 6\)"),
        (lambda x: gemm(x.T, x, x), "contiguous"),
        (lambda x: gemm(x.half(), x, x), "float32, got torch.float16"),
        (lambda x: gemm(x, x, x, x[0, :5]), r"shape \(6,\), got \(5,\)"),
        (lambda x: batched_gemm(x[None], x[None], x[None, :5], None, 1, 1), r"got \(1, 5, 6\)"),
        (lambda x: batched_gemm(x[None], x[None], x[None], x.T[None], 1, 1), "contiguous"),
    ],
)
def test_what_the_kernel_would_misread_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.ones(6, 6))


@pytest.mark.parametrize("threads", [1, 4])
@pytest.mark.parametrize(
    ("count", "rows", "columns", "depth"),
    [(1, 1, 1, 1), (3, 1, 9, 5), (2, 7, 1, 5), (6, 83, 70, 530), (0, 2, 2, 2), (2, 2, 3, 0)],
)
def test_stacks_of_matrices_in_any_layout(each_set, dtype, threads, count, rows, columns, depth):
    a, b, addend = (
        randn(count, *shape, dtype=dtype)
        for shape in ((rows, depth), (depth, columns), (rows, columns))
    )
    expected = exact(a) @ exact(b)
    arrangements = (
        torch.clone,
        lambda x: x.mT.contiguous().mT,
        lambda x: x.repeat(1, 1, 2)[..., : x.shape[2]],
    )
    torch.set_num_threads(threads)
    for left, right in itertools.product(arrangements, repeat=2):
        out = torch.full(expected.shape, math.nan)
        assert_rounded(batched_gemm(out, left(a), right(b), None, 1, 1), expected)
        batched_gemm(out, left(a), right(b), addend, -0.5, 3)
        assert_rounded(out, -0.5 * expected + 3 * exact(addend))


@pytest.mark.parametrize("tokens", [1, 37])
def test_the_three_products_of_a_linear_layer(each_library, dtype, tokens):
    x, grad = randn(2, tokens, 45, dtype=dtype), randn(2, tokens, 70, dtype=dtype)
    weight, bias = randn(70, 45, dtype=dtype), randn(70, dtype=dtype)
    y, grad_x = matmul.project(x, weight, bias), matmul.matmul(grad, weight)
    assert (y.dtype, grad_x.dtype) == (dtype, dtype)
    assert_rounded(y, exact(x) @ exact(weight).T + exact(bias))
    assert_rounded(grad_x, exact(grad) @ exact(weight))
    for total in randn(70, 45), randn(70, 45, dtype=dtype):
        expected = exact(total) + torch.einsum("bso,bsi->oi", exact(grad), exact(x))
        matmul.add_weight_gradient(total, grad, x)
        assert_rounded(total, expected)


def test_autograd_can_follow_a_projection(each_library):
    inputs = randn(20, 9), randn(11, 9), randn(11)
    assert_same_function(matmul.project, lambda x, weight, bias: x @ weight.T + bias, *inputs)


def test_traced_tensors_get_their_outputs_without_a_launch(each_library):
    with FakeTensorMode():
        x, weight = torch.ones(2, 9, 5), torch.ones(7, 5)
        y = matmul.project(x, weight, weight[:, 0].contiguous())
        matmul.add_weight_gradient(weight, y, x)
        assert (y.shape, matmul.matmul(y, weight).shape) == ((2, 9, 7), x.shape)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_few_rows_against_float64(dtype, each_set):
    generator = torch.Generator().manual_seed(0)
    for rows, columns, depth in *((n, 5, 33) for n in range(10)), (1, 1, 1), (63, 1001, 130):
        x, weight, bias = (
            torch.randn(shape, generator=generator).to(dtype)
            for shape in ((1, rows, depth), (columns, depth), (columns,))
        )
        for addend in bias, None:
            exact = x.double() @ weight.double().T + (0 if addend is None else addend.double())
            found = project_few_rows(x, weight, addend)
            torch.testing.assert_close(
                found, exact.to(dtype), rtol=2 * torch.finfo(dtype).eps, atol=2e-5
            )


@pytest.mark.parametrize("rows", [16, 17, 64, 65])
def test_a_decoding_step_of_any_size_against_float64(rows, each_library):
    generator = torch.Generator().manual_seed(rows)
    x, weight = (torch.randn(shape, generator=generator) for shape in ((rows, 1, 40), (23, 40)))
    expected = (x.double() @ weight.double().T).float()
    torch.testing.assert_close(matmul.project(x, weight), expected)
