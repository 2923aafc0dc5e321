"""What only the C++ backend has: threads, conversions, checks and the build."""

import inspect
import sys

import pytest
import torch
from torch._subclasses import FakeTensorMode

import megatron
from megatron import kernels
from megatron.config.errors import UserError
from megatron.kernels import (
    Activation,
    AdamStep,
    AttentionOptions,
    Dropout,
    cpu,
    native,
    reference,
)
from tests.kernels.compare import randn

DROPOUT = Dropout(0.1, key=3, first_sample=0)
STEP = AdamStep(3, 0.01, 0.9, 0.95, 1e-8, 0.1, 0.5)


def run_every_kernel(kernels, x, grad, weight):
    """The results for each row of x [sample, position, channel], then the sums over rows."""
    samples, positions, columns = x.shape
    sums = [x.new_zeros(columns) for _ in range(8)]
    gated, options = Activation("silu", gated=True), AttentionOptions(0.5, DROPOUT)
    y, mean, rstd = kernels.norm_forward(x, weight, weight, 1e-5, True)
    activated = kernels.activation_forward(x, weight, gated)
    probabilities, dropped = kernels.softmax_forward(x.unsqueeze(1).clone(), options, 200)
    tables = weight[:20].repeat(positions, 1)
    logits = x.flatten(0, 1).clone()
    lse = kernels.log_sum_exp(logits, columns - 3)
    targets = torch.ones_like(lse, dtype=torch.int64)
    kernels.cross_entropy_backward(logits, columns - 3, lse, targets, lse)
    master, normal = x.flatten().clone(), torch.empty_like(logits)
    kernels.adamw(master, grad.flatten(), master.clone(), master.square(), None, STEP)
    kernels.fill_normal(normal, 7, 1.0, 3, columns)
    kernels.add_column_sums(sums[0], x)
    summed, normed, *moments = kernels.dropout_add_norm_forward(
        x, weight, grad, DROPOUT, weight, weight, 1e-5, True
    )
    by_row = [
        normed,
        *kernels.dropout_add_norm_backward(
            grad, x, summed, weight, *moments, sums[5], sums[6], DROPOUT, x.dtype, sums[7]
        ),
        y,
        kernels.norm_backward(grad, grad, x, weight, mean, rstd, sums[1], sums[2]),
        kernels.activation_backward(activated, x, weight, gated, sums[3]),
        kernels.dropout_add_forward(x, weight, grad, DROPOUT),
        kernels.dropout_add_backward(grad, DROPOUT, x.dtype, sums[4]),
        dropped,
        *kernels.softmax_backward(grad.unsqueeze(1).clone(), probabilities, options, 200),
        kernels.unpack_heads(x.repeat(1, 1, 3), 1, columns, tables, tables)[1],
        logits,
        master,
        normal,
    ]
    sums.append(kernels.sum_of_squares(x.flatten()))
    return [rows.view(samples, positions, columns) for rows in by_row], sums


def test_cpu_tensors_get_every_function_of_the_reference():
    assert kernels.backend(torch.empty(1)) is cpu
    for name, function in inspect.getmembers(reference, inspect.isfunction):
        assert inspect.signature(getattr(cpu, name)) == inspect.signature(function)


@pytest.mark.parametrize("threads", [2, 3])
def test_the_thread_count_changes_no_bit(each_set, threads):
    inputs = randn(3, 101, 334), randn(3, 101, 334), randn(334)
    alone = run_every_kernel(cpu, *inputs)
    torch.set_num_threads(threads)
    torch.testing.assert_close(run_every_kernel(cpu, *inputs), alone, rtol=0, atol=0)


def test_a_row_does_not_depend_on_the_others(each_set):
    x, grad, weight = randn(2, 70, 334), randn(2, 70, 334), randn(334)
    together, _ = run_every_kernel(cpu, x, grad, weight)
    alone, _ = run_every_kernel(cpu, x[:1, :5], grad[:1, :5], weight)
    torch.testing.assert_close(alone, [rows[:1, :5] for rows in together], rtol=0, atol=0)


def test_no_rows_sum_to_zero():
    _, sums = run_every_kernel(cpu, randn(0, 4, 50), randn(0, 4, 50), randn(50))
    assert not any(total.any() for total in sums)


@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16])
def test_conversions_round_like_torch(each_set, narrow):
    def convert(x, dtype):
        return cpu.dropout_add_backward(x.view(1, 1, -1), None, dtype, None).flatten()

    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    every_value = torch.arange(-(2**15), 2**15).to(torch.int16).view(narrow)
    wide = every_value.float()
    torch.testing.assert_close(convert(every_value, torch.float32), wide, **exactly)
    ties = torch.cat([wide[:-1] / 2 + wide[1:] / 2, torch.tensor([65520, 1e5, 3.4e38])])
    for nudge in -1, 0, 1:
        x = (ties.view(torch.int32) + nudge).view(torch.float32)
        torch.testing.assert_close(convert(x, narrow), x.to(narrow), **exactly)


def test_traced_tensors_get_their_outputs_without_a_launch():
    def shapes(device):
        x, weight = torch.ones(2, 9, 50, device=device), torch.ones(50, device=device)
        by_row, sums = run_every_kernel(cpu, x, x, weight)
        return [(result.shape, result.dtype) for result in by_row + sums]

    real = shapes("cpu")
    assert shapes("meta") == real
    with FakeTensorMode():
        assert shapes("cpu") == real


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: cpu.norm_forward(x, x[0, :5], None, 1e-5, True), r"shape \(6,\), got \(5,\)"),
        (lambda x: cpu.norm_forward(x.T, x[0], None, 1e-5, True), "contiguous"),
        (lambda x: cpu.sum_of_squares(x.double()), "got torch.float64"),
        (lambda x: cpu.adamw(x.half(), x, x, x, None, STEP), "float32, got torch.float16"),
        (lambda x: cpu.activation_forward(x[0, :5], None, Activation("silu", True)), "pairs"),
        (lambda x: cpu.activation_forward(x, None, Activation("tanh")), "unknown activation tanh"),
        (lambda x: cpu.unpack_heads(x[None], 1, 2, x, x), "6 pairs of 2 channels"),
        (
            lambda x: cpu.unpack_heads(x[None], 1, 2, *torch.ones(2, 5, 1)),
            r"\(6, 1\), got \(5, 1\)",
        ),
        (lambda x: cpu.log_sum_exp(x, -1), "-1 columns"),
        (lambda x: cpu.fill_normal(x, 1, 1.0, -1, 6), "starts at 0"),
        (lambda x: cpu.softmax_forward(x[None, None], AttentionOptions(1), -1), "start at 0"),
        (
            lambda x: cpu.softmax_forward(
                x[None, None], AttentionOptions(1, None, 0, x[:1].int()), 2
            ),
            r"shape \(1, 6\), got \(1, 4\)",
        ),
    ],
)
def test_what_a_kernel_would_misread_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.ones(6, 6))


def test_a_missing_instruction_set_is_refused():
    with pytest.raises(ValueError, match="baseline, but not mmx"), native.instruction_set("mmx"):
        pass


def test_a_missing_build_names_the_command(monkeypatch):
    monkeypatch.delattr(megatron, "_native")
    monkeypatch.setitem(sys.modules, "megatron._native", None)
    native.extension.cache_clear()
    with pytest.raises(UserError, match=r"python setup\.py build_ext --inplace"):
        cpu.sum_of_squares(torch.ones(1))


def test_a_build_of_other_code_is_refused(monkeypatch):
    monkeypatch.delattr(native.extension(), "interface")
    with pytest.raises(UserError, match=r"another version of the code.*build_ext --inplace"):
        native.extension.__wrapped__()
