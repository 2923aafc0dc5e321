"""Linear layers split over the tensor-parallel ranks (Shoeybi et al., 2019).

A column-parallel layer reads the residual stream and feeds a row-parallel one, which writes to it.
So a pair costs one sum over the ranks each way.
"""

from typing import Any

from torch import Tensor, nn

from megatron import kernels
from megatron.kernels.function import Function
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
        return linear(x, self.weight, self.bias if add_bias else None, self.stream, _LOCAL)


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
    """Collects its input from `source` and sums its output into `sink`; backward, the reverse.

    At most one of the two has several ranks.
    """
    return _Linear.apply(x, weight, bias, source, sink)


class _Linear(Function):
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
        ctx.operands = weight, bias, source, sink
        if not source.split and sink.group.size == 1:
            return project(x, weight, bias)

        def product(rows: Tensor, out: Tensor) -> None:
            project(rows, weight, bias, out)

        if source.split:
            return source.collect_and_multiply(x, product, weight.shape[0])[1]
        return sink.multiply_and_sum(x, product, weight.shape[0])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (x,), (weight, bias, source, sink) = ctx.saved_tensors, ctx.operands
        trains, grad = weight.requires_grad, grad.contiguous()
        # Each message travels during the matrix product that follows it.
        collected = source.start_collect(x.detach()) if source.split and trains else None
        if sink.split:
            grad, grad_x = sink.collect_and_multiply(
                grad, lambda rows, out: matmul(rows, weight, out), weight.shape[1]
            )
        else:
            grad_x = matmul(grad, weight)
        summed = source.start_sum(grad_x) if source.group.size > 1 else None
        if collected:
            x = collected()
        elif trains and weight.postponed is not None:
            x = x.detach()  # The job must not keep the graph alive.
        grad_weight = weight.add_gradient(lambda total: add_weight_gradient(total, grad, x))
        bias_sum = gradient_sum(bias) if bias is not None and bias.requires_grad else None
        if bias_sum is not None:
            kernels.backend(grad).add_column_sums(bias_sum, grad)
        return summed() if summed else grad_x, grad_weight, hand_over(bias, bias_sum), None, None
