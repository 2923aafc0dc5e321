"""The product of a tensor-parallel linear layer, with its messages, forward and backward."""

from typing import Any

from torch import Tensor

from megatron import kernels
from megatron.kernels.function import Function
from megatron.kernels.gradients import accumulate
from megatron.kernels.matmul import add_weight_gradient, matmul, project
from megatron.parallel.residual import ResidualStream
from megatron.parallel.weight import Weight

#: The side of a linear layer that needs no message.
LOCAL = ResidualStream()


def linear(
    x: Tensor, weight: Tensor, bias: Weight | None, source: ResidualStream, sink: ResidualStream
) -> Tensor:
    """Collects its input from `source` and sums its output into `sink`; backward, the reverse.

    At least one of the two is `LOCAL`.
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
        of_weight = of_bias = None
        if trains:
            _, of_weight = accumulate([weight], lambda total: add_weight_gradient(total, grad, x))
        if bias is not None and bias.requires_grad:
            add_sums = kernels.backend(grad).add_column_sums
            _, of_bias = accumulate([bias], lambda total: add_sums(total, grad))
        return summed() if summed else grad_x, of_weight, of_bias, None, None
