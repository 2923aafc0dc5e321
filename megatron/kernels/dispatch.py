"""Chooses the kernel bodies for a device."""

from types import ModuleType

from torch import Tensor

from megatron.kernels import cpu, reference
from megatron.kernels.triton_loader import triton_bodies


def body(tensor: Tensor) -> ModuleType:
    """The module whose kernels suit this tensor. Each has the functions of `reference`."""
    if tensor.is_cpu:
        return cpu
    if tensor.is_cuda:
        return triton_bodies(tensor.device) or reference
    return reference
