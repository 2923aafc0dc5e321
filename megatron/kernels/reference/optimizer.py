"""The gradient norm and AdamW."""

import math

import torch
from torch import Tensor

from megatron.kernels.specs import AdamStep


def sum_of_squares(*flats: Tensor) -> Tensor:
    """The float64 sum of the squares of flat tensors; not finite if any element is not."""
    return torch.stack([x.float().square().sum(dtype=torch.float64) for x in flats]).sum()


def adamw(
    master: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    rounded: Tensor | None,
    step: AdamStep,
) -> None:
    """Update flat float32 state in place, and write a 16-bit copy of the weights to `rounded`.

    An element's result does not depend on its place in the range, which ZeRO moves.
    """
    grad = grad.float() * step.grad_factor
    exp_avg.lerp_(grad, 1 - step.beta1)
    exp_avg_sq.mul_(step.beta2).addcmul_(grad, grad, value=1 - step.beta2)
    deviation = exp_avg_sq.sqrt() / math.sqrt(1 - step.beta2**step.number) + step.eps
    master.mul_(1 - step.lr * step.weight_decay)
    master.addcdiv_(exp_avg, deviation, value=-step.lr / (1 - step.beta1**step.number))
    if rounded is not None:
        rounded.copy_(master)
