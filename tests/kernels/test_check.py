"""The comparison of a kernel with the reference."""

import math
from types import SimpleNamespace

import pytest
import torch

from megatron.kernels import dispatch, reference
from megatron.kernels.check import Call, compare, recording, relative_error
from tests.kernels.triton_calls import calls

CPU = torch.device("cpu")


def examples(dtype, device):
    labelled = calls(dtype, device)
    del labelled["softmax_backward"]  # Its probabilities are not zero where its mask hides keys.
    return [Call(name, arguments, {}) for name, arguments in labelled.values()]


def faults(verdicts):
    return {name: verdict.fault for name, verdict in verdicts.items() if verdict.fault}


def test_sound_kernels_pass(backend, dtype):
    kernels, device = backend
    with dispatch.substituted(device, kernels):
        verdicts = compare(examples(dtype, device), device)
    assert "adamw" in verdicts and not faults(verdicts)


def one_element_off(*arguments):
    y, mean, rstd = reference.norm_forward(*arguments)
    y[-1, -1] += 0.25
    return y, mean, rstd


def one_nan(*arguments):
    y = reference.activation_forward(*arguments)
    y[3, 5] = math.nan
    return y


def overwrites_the_sum(column_sum, x):
    reference.add_column_sums(column_sum.zero_(), x)


def only_the_targets(logits, *others):
    """The other elements are thousands of times smaller."""
    reference.cross_entropy_backward(logits, *others)
    logits.masked_fill_(logits.abs() < 0.01 * logits.abs().max(), 0)


def spoils_its_input(logits, *others):
    result = reference.log_sum_exp(logits, *others)
    logits[0, 0] = 1e3
    return result


@pytest.mark.parametrize(
    ("name", "kernel", "fault"),
    [
        ("norm_forward", one_element_off, "differs"),
        ("activation_forward", one_nan, "differs from PyTorch's by inf"),
        ("add_column_sums", overwrites_the_sum, "differs"),
        ("cross_entropy_backward", only_the_targets, "differs"),
        ("log_sum_exp", spoils_its_input, "differs"),
        ("sum_of_squares", lambda x: x.square().sum(), "it gives torch.bfloat16 []"),
        ("adamw", lambda *arguments: None, "differs"),
        ("fill_normal", lambda *arguments: 1 / 0, "cannot run (ZeroDivisionError: division by"),
    ],
)
def test_a_wrong_kernel_is_found_and_no_other(name, kernel, fault):
    with dispatch.substituted(CPU, SimpleNamespace(**vars(reference) | {name: kernel})):
        found = faults(compare(examples(torch.bfloat16, CPU), CPU))
    assert list(found) == [name] and fault in found[name]


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([0, 0], [0, 0], 0),
        ([3, 1.5], [3, 1], 0.5 / (1 + 2)),
        ([-math.inf, 1], [-math.inf, 1], 0),
        ([5, 1], [math.nan, 1], 0),
        ([math.nan, 1], [1, 1], math.inf),
        ([math.inf, 1], [1, 1], math.inf),
        ([1, 1], [-math.inf, 1], math.inf),
    ],
)
def test_relative_error(actual, expected, error):
    actual, expected = (torch.tensor(each, dtype=torch.float32) for each in (actual, expected))
    assert relative_error(actual, expected).item() == pytest.approx(error)


def test_a_recorded_product_keeps_all_rows_but_few_experts():
    x, weight, ends = torch.ones(9, 2), torch.arange(6.0).view(6, 1, 1), [1, 1, 2, 4, 7, 9]
    with recording(CPU) as recorded:
        y = dispatch.backend(x).grouped_matmul(x[:, :1], weight, torch.tensor(ends).int())
    ((_, (_, kept, its_ends), _),) = recorded
    assert y.flatten().tolist() == [0, 2, 3, 3, 4, 4, 4, 5, 5]
    assert (kept.untyped_storage().nbytes(), its_ends.tolist()) == (4 * 4, [1, 1, 2, 9])


def test_a_recorded_call_keeps_its_values_strides_alignment_and_overlaps():
    x = torch.arange(24.0).view(4, 6)
    with recording(CPU) as recorded:
        dispatch.backend(x).add_column_sums(x[0, 1:4], x[1:, ::2])
    ((name, (column_sum, rows), _),) = recorded
    assert x[0].tolist() == [0, 37, 44, 51, 4, 5]
    assert (name, column_sum.tolist()) == ("add_column_sums", [1, 2, 3])
    assert rows.stride() == (6, 2) and rows.data_ptr() - column_sum.data_ptr() == 5 * 4
    assert column_sum.storage_offset() == 1
