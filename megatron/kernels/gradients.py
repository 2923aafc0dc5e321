"""Lets a kernel add a weight's gradient straight into the optimizer's flat buffer."""

import torch
from torch import Tensor


def main_grad(weight: Tensor) -> Tensor | None:
    """The weight's view of the flat gradient buffer, if an optimizer has given it one."""
    return getattr(weight, "main_grad", None)


def gradient_sum(weight: Tensor | None) -> Tensor | None:
    """The float32 buffer that a kernel adds this weight's gradient to. Pass it to `hand_over`."""
    if weight is None:
        return None
    flat = main_grad(weight)
    if flat is not None and flat.dtype == torch.float32:
        return flat
    return torch.zeros_like(weight, dtype=torch.float32)


def hand_over(weight: Tensor | None, total: Tensor | None) -> Tensor | None:
    """What backward returns for the weight: nothing, if the flat buffer takes its gradient."""
    if weight is None or total is None or not weight.requires_grad:
        return None
    flat = main_grad(weight)
    if flat is None:
        return total.to(weight.dtype)
    if flat is not total:
        flat += total
    return None
