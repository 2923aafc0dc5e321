"""Short ways through autograd, where the host spends a third of its time for a block."""

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

_UNCHANGED = contextlib.nullcontext()


class _Unwrapped(torch.autograd.function.FunctionMeta):
    def __init__(cls: Any, *definition: Any) -> None:
        super().__init__(*definition)
        record, forward = super(torch.autograd.Function, cls).apply, cls.forward  # type: ignore[misc]

        def apply(*inputs: Any) -> Any:
            return record(*inputs) if torch.is_grad_enabled() else forward(FunctionCtx(), *inputs)

        cls.apply = staticmethod(apply)
        cls._backward_cls.apply = cls.backward


class Function(torch.autograd.Function, metaclass=_Unwrapped):
    """C++ calls its passes without the Python that torch puts round them for functorch's sake.

    Without gradients, as in decoding, `apply` is a plain call of `forward`, whose `ctx` then
    has no `needs_input_grad`.
    """


def run_backward(output: Tensor, grad: Tensor, *, builds_graphs: bool) -> None:
    """`output.backward(grad)`, on this thread: autograd's own would cost two wake-ups.

    Unless it `builds_graphs`, as torch's checkpointing does, its operations skip autograd's layer.
    """
    with (
        torch.autograd.set_multithreading_enabled(False),
        _UNCHANGED if builds_graphs else torch._C._AutoDispatchBelowADInplaceOrView(),
    ):
        torch.autograd.Variable._execution_engine.run_backward(
            (output,), (grad,), False, False, (), allow_unreachable=True, accumulate_grad=True
        )
