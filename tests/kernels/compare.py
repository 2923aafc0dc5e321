"""Compares a kernel with the same maths written for float64 tensors."""

import torch

from megatron.kernels.philox import keep_mask


def randn(*shape, dtype=torch.float32, device="cpu", scale=1.0):
    return (scale * torch.randn(shape)).to(device, dtype)


def exact(tensor):
    return None if tensor is None else tensor.detach().to("cpu", torch.float64, copy=True)


def assert_rounded(actual, expected, roundings=1):
    """`actual` is `expected` but for float32 arithmetic and a few roundings to its own dtype."""
    size = expected.abs().max().item() if expected.numel() else 0
    place = torch.finfo(actual.dtype).eps
    # One rounding is relative to the element. Earlier ones are relative to the terms that made it.
    atol = (2e-6 + (roundings - 1) * place / 2) * size + 1e-7
    torch.testing.assert_close(exact(actual), expected.detach(), rtol=place, atol=atol)


def assert_same_function(function, oracle, *inputs, roundings=1):
    """Both give the same outputs, and the same gradient for every input that is not None."""
    ours = [x if x is None else x.detach().requires_grad_() for x in inputs]
    theirs = [x if x is None else exact(x).requires_grad_() for x in inputs]
    outputs, expected = _as_tuple(function(*ours)), _as_tuple(oracle(*theirs))
    for output, expectation in zip(outputs, expected, strict=True):
        assert_rounded(output, expectation, roundings)

    grads = [randn(*y.shape, dtype=y.dtype, device=y.device) for y in outputs]
    torch.autograd.backward(expected, [exact(grad) for grad in grads])
    torch.autograd.backward(outputs, grads)
    for x, expectation in zip(ours, theirs, strict=True):
        if x is not None:
            assert_rounded(x.grad, expectation.grad, roundings)
    return outputs


def dropped(x, dropout, first_head=0, first_row=0):
    """Dropout of [sample, head, row, column], by the mask that test_philox.py checks."""
    if dropout is None:
        return x
    return x * keep_mask(dropout, x, first_head, first_row) / (1 - dropout.probability)


def capped(x, soft_cap):
    return x if soft_cap is None else soft_cap * torch.tanh(x / soft_cap)


def _as_tuple(outputs):
    return outputs if isinstance(outputs, tuple) else (outputs,)
