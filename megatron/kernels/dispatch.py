"""Chooses the kernel bodies for a device."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from megatron.kernels import cpu, reference
from megatron.kernels.triton_loader import TritonBodies

_BODIES: dict[str, Any] = {"cpu": cpu, "cuda": TritonBodies()}


def backend(tensor: Tensor) -> Any:
    """The kernels that suit this tensor: a namespace with the functions of `reference`."""
    if tensor.is_cuda:
        return _BODIES["cuda"]
    return _BODIES["cpu"] if tensor.is_cpu else reference


def bodies_of(device: torch.device) -> Any:
    """What `backend` gives for the tensors of a CPU or a GPU."""
    return _BODIES[device.type]


def fall_back(device: torch.device, name: str) -> None:
    """From now on, the PyTorch body runs in place of this kernel."""
    setattr(bodies_of(device), name, getattr(reference, name))


def has_fallen_back(device: torch.device, name: str) -> bool:
    return vars(bodies_of(device)).get(name) is getattr(reference, name)


def uses_triton(device: torch.device) -> bool:
    """False once every kernel that was tried has been replaced, as where there is no compiler."""
    if device.type != "cuda":
        return False
    tried = vars(bodies_of(device))
    return not (tried and all(has_fallen_back(device, name) for name in tried))


@contextlib.contextmanager
def substituted(device: torch.device, bodies: object) -> Iterator[None]:
    """Within the block, `backend` gives these on all threads."""
    before, _BODIES[device.type] = _BODIES[device.type], bodies
    try:
        yield
    finally:
        _BODIES[device.type] = before
