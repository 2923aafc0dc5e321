"""The differentiable operations of a mixture of experts. `reference/experts.py` has the terms."""

from typing import Any

import torch
from torch import Tensor

from megatron.kernels.dispatch import backend
from megatron.kernels.function import Function
from megatron.kernels.gradients import accumulate
from megatron.kernels.matmul import add_weight_gradient, matmul, project


def router_logits(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """x @ weight.T + bias in float32. In 16 bits, one token in 25 would have a tie at the cut."""
    return _RouterLogits.apply(x, weight, bias)


def permute(x: Tensor, places: Tensor) -> Tensor:
    """From [token, column] to rows that are sorted by expert, one for each choice."""
    return _Permute.apply(x.contiguous(), places)


def unpermute(rows: Tensor, places: Tensor, weights: Tensor | None = None) -> Tensor:
    """From sorted rows back to [token, column]: the weighted sum of each token's."""
    return _Unpermute.apply(rows, places, weights if weights is None else weights.contiguous())


def grouped_linear(rows: Tensor, weight: Tensor, bias: Tensor | None, ends: Tensor) -> Tensor:
    """A linear layer with one weight and bias for each expert's rows."""
    return _GroupedLinear.apply(rows, weight, bias, ends)


class _RouterLogits(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x)
        ctx.weights = weight, bias
        if x.is_cpu or x.dtype == torch.float32:
            logits = project(x.float(), weight.float())
        else:
            rows = torch.mm(x.flatten(0, -2), weight.t(), out_dtype=torch.float32)
            logits = rows.view(*x.shape[:-1], len(weight))
        return logits if bias is None else logits + bias

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (x,), (weight, bias) = ctx.saved_tensors, ctx.weights
        narrow, of_weight, of_bias = grad.to(x.dtype).contiguous(), None, None
        if weight.requires_grad:
            _, of_weight = accumulate([weight], lambda total: add_weight_gradient(total, narrow, x))
        if bias is not None and bias.requires_grad:
            _, of_bias = accumulate([bias], lambda total: total.add_(grad.flatten(0, -2).sum(0)))
        return matmul(narrow, weight), of_weight, of_bias


class _Permute(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, places: Tensor) -> Tensor:
        ctx.places = places
        return backend(x).spread_rows(x, places)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return backend(grad).sum_rows(grad.contiguous(), ctx.places, None), None


class _Unpermute(Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, places: Tensor, weights: Tensor | None) -> Tensor:
        ctx.places = places
        if weights is not None:
            ctx.save_for_backward(rows, weights)
        return backend(rows).sum_rows(rows, places, weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        grad = grad.contiguous()
        if not (saved := ctx.saved_tensors):
            return backend(grad).spread_rows(grad, ctx.places), None, None
        of_rows, of_weights = backend(grad).sum_rows_backward(grad, saved[0], ctx.places, saved[1])
        return of_rows, None, of_weights


class _GroupedLinear(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, ends: Tensor) -> Tensor:
        if weight.requires_grad:
            ctx.save_for_backward(x)
        ctx.operands = weight, bias, ends
        return backend(x).grouped_project(x, weight, bias, ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (weight, bias, ends), grad = ctx.operands, grad.contiguous()
        kernels, of_weight, of_bias = backend(grad), None, None
        if weight.requires_grad:
            x = ctx.saved_tensors[0].detach()  # A postponed job must not keep the graph alive.
            add = kernels.add_grouped_weight_gradient
            _, of_weight = accumulate([weight], lambda total: add(total, grad, x, ends))
        if bias is not None and bias.requires_grad:
            add_sums = kernels.add_grouped_column_sums
            _, of_bias = accumulate([bias], lambda total: add_sums(total, grad, ends))
        return kernels.grouped_matmul(grad, weight, ends), of_weight, of_bias, None
