"""Float32 arithmetic that several kernels share."""

from torch import Tensor


def with_bias(x: Tensor, bias: Tensor | None) -> Tensor:
    return x.float() if bias is None else x.float() + bias


def capped(x: Tensor, soft_cap: float | None) -> Tensor:
    return soft_cap * (x.float() / soft_cap).tanh() if soft_cap else x


def gain_of(weight: Tensor, plus_one: bool) -> Tensor:
    return weight.float() + 1 if plus_one else weight
