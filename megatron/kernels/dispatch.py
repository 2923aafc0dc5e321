"""Chooses the kernel bodies for a device."""

from types import ModuleType

from torch import Tensor

from megatron.kernels import reference


def body(tensor: Tensor) -> ModuleType:
    """The module whose kernels suit this tensor. Each has the functions of `reference`."""
    return reference
