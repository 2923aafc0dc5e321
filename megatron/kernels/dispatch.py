"""Chooses the backend, which is the set of kernels, for a device."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from megatron.kernels import cpu, reference
from megatron.kernels.triton_loader import TritonBackend

_BACKENDS: dict[str, Any] = {"cpu": cpu, "cuda": TritonBackend()}


def backend(tensor: Tensor) -> Any:
    """The kernels that suit this tensor: a namespace with the functions of `reference`."""
    if tensor.is_cuda:
        return _BACKENDS["cuda"]
    # On the meta device the C++ kernels only allocate, about as much as the Triton ones.
    return _BACKENDS["cpu"]


def backend_of(device: torch.device) -> Any:
    """What `backend` gives for the tensors of a CPU or a GPU."""
    return _BACKENDS[device.type]


def fall_back(device: torch.device, name: str) -> None:
    """From now on, the reference runs in place of this kernel."""
    setattr(backend_of(device), name, getattr(reference, name))


def has_fallen_back(device: torch.device, name: str) -> bool:
    return vars(backend_of(device)).get(name) is getattr(reference, name)


def uses_triton(device: torch.device) -> bool:
    """False once every kernel that was tried has been replaced, as where there is no compiler."""
    if device.type != "cuda":
        return False
    tried = vars(backend_of(device)).keys() - {"scaled_matmul"}  # That one is torch's.
    return not (tried and all(has_fallen_back(device, name) for name in tried))


@contextlib.contextmanager
def substituted(device: torch.device, kernels: object) -> Iterator[None]:
    """Within the block, `backend` gives these on all threads."""
    before, _BACKENDS[device.type] = _BACKENDS[device.type], kernels
    try:
        yield
    finally:
        _BACKENDS[device.type] = before
