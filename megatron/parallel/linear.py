"""Linear layers split over the tensor-parallel ranks (Shoeybi et al., 2019).

A column-parallel layer reads the residual stream and feeds a row-parallel one, which writes to it.
So a pair costs one sum over the ranks each way.
"""

from typing import Any

import torch
from torch import Tensor, nn

from megatron import kernels
from megatron.kernels.gradients import gradient_sum, hand_over
from megatron.kernels.matmul import add_weight_gradient, matmul, project
from megatron.parallel.residual import ResidualStream
from megatron.parallel.weight import Placement, Weight

_LOCAL = ResidualStream()


class ColumnParallelLinear(nn.Module):
    """Gives this rank's share of the outputs."""

    def __init__(
        self, inputs: int, outputs: int, stream: ResidualStream, *, std: float, bias: bool
    ) -> None:
        super().__init__()
        self.stream = stream
        self.weight = Weight.declare(Placement.split((outputs, inputs), 0, stream.group), std=std)
        self.bias = Weight.declare(Placement.split((outputs,), 0, stream.group)) if bias else None

    def forward(self, x: Tensor, *, add_bias: bool = True) -> Tensor:
        """Without `add_bias`, the caller fuses the bias into the next operation."""
        return column_parallel_linear(x, self.weight, self.bias if add_bias else None, self.stream)


class RowParallelLinear(nn.Module):
    """Takes this rank's share of the inputs. The caller fuses the bias into the residual add."""

    def __init__(
        self, inputs: int, outputs: int, stream: ResidualStream, *, std: float, bias: bool
    ) -> None:
        super().__init__()
        self.stream = stream
        self.weight = Weight.declare(Placement.split((outputs, inputs), 1, stream.group), std=std)
        self.bias = Weight.declare(Placement.replicated((outputs,))) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, None, _LOCAL, self.stream)


def column_parallel_linear(
    x: Tensor, weight: Weight, bias: Weight | None, stream: ResidualStream
) -> Tensor:
    return linear(x, weight, bias, stream, _LOCAL)


def linear(
    x: Tensor, weight: Tensor, bias: Weight | None, source: ResidualStream, sink: ResidualStream
) -> Tensor:
    """Collects its input from `source` and sums its output into `sink`; backward, the reverse."""
    return _Linear.apply(x, weight, bias, source, sink)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Weight,
        bias: Weight | None,
        source: ResidualStream,
        sink: ResidualStream,
    ) -> Tensor:
        ctx.save_for_backward(x)
        ctx.weight, ctx.bias, ctx.source, ctx.sink = weight, bias, source, sink
        return sink.start_sum(project(source.start_collect(x)(), weight, bias))()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        grad = ctx.sink.start_collect(grad.contiguous())()
        trains, grad_weight = ctx.weight.requires_grad, None
        # Each message travels during the matrix product that follows it.
        collected = ctx.source.start_collect(ctx.saved_tensors[0].detach()) if trains else None
        grad_x = ctx.source.start_sum(matmul(grad, ctx.weight))
        if collected:
            x = collected()
            grad_weight = ctx.weight.add_gradient(lambda total: add_weight_gradient(total, grad, x))
        bias_sum = gradient_sum(ctx.bias)
        if bias_sum is not None:
            kernels.body(grad).add_column_sums(bias_sum, grad)
        return grad_x(), grad_weight, hand_over(ctx.bias, bias_sum), None, None
