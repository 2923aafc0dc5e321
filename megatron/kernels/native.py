"""Hands tensors to the C++ kernels, which see only addresses and trust them."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from megatron._build import NOT_BUILT, OUTDATED
from megatron.config.errors import UserError

FLOATS = torch.float32, torch.bfloat16, torch.float16
FLOAT32 = (torch.float32,)
INT32 = (torch.int32,)

#: Address, dtype and strides.
Memory = tuple[int, int, tuple[int, ...]]

# In the order of `Dtype` in csrc/arguments.h.
_DTYPE_NUMBERS = {
    dtype: number
    for number, dtype in enumerate([*FLOATS, torch.float64, torch.int32, torch.int64], start=1)
}

#: As in csrc/module.cpp. A build from before a `git pull` may have another.
_INTERFACE = 9

_PLAIN = {bool, int, float, tuple, type(None)}

_chosen_set: str | None = None


def instruction_sets() -> list[str]:
    """The instruction sets that this build and this CPU have. Kernels use the first and fastest."""
    return list(extension().instruction_sets)


@contextlib.contextmanager
def instruction_set(name: str) -> Iterator[None]:
    """Run the kernels with another of `instruction_sets`."""
    global _chosen_set
    if name not in instruction_sets():
        raise ValueError(f"this CPU has {', '.join(instruction_sets())}, but not {name}")
    previous, _chosen_set = _chosen_set, name
    try:
        yield
    finally:
        _chosen_set = previous


def expect(
    shape: Sequence[int],
    *tensors: Tensor | None,
    dtypes: Sequence[torch.dtype] = FLOATS,
    strided: bool = False,
) -> None:
    """Refuse any tensor that a kernel would misread."""
    for tensor in tensors:
        if tensor is None:
            continue
        if tensor.shape != shape:
            raise ValueError(f"expected shape {tuple(shape)}, got {tuple(tensor.shape)}")
        if tensor.dtype not in dtypes:
            raise ValueError(f"expected {' or '.join(map(str, dtypes))}, got {tensor.dtype}")
        if not (strided or tensor.is_contiguous()):
            raise ValueError(f"expected a contiguous tensor, got strides {tensor.stride()}")


def describe(tensor: Tensor | None, strides: tuple[int, ...] | None = None) -> Memory | None:
    """The tensor as C++ takes it. One that is only being traced has no memory."""
    if tensor is None or type(tensor) is FakeTensor:
        return None
    if tensor.is_cpu:
        return tensor.data_ptr(), _DTYPE_NUMBERS[tensor.dtype], strides or tensor.stride()
    if tensor.is_meta:
        return None
    raise ValueError(f"expected a CPU tensor, got one on {tensor.device}")


def launch(kernel: str, *arguments: object) -> None:
    """Run a kernel on torch's number of threads, unless its tensors are only being traced."""
    plain = []
    for argument in arguments:
        is_tensor = type(argument) not in _PLAIN and isinstance(argument, Tensor)
        if is_tensor and (argument := describe(argument)) is None:  # type: ignore[arg-type]
            return
        plain.append(argument)
    extension().set_threads(torch.get_num_threads())
    _kernel(kernel, _chosen_set)(*plain)


@functools.cache
def _kernel(name: str, instruction_set: str | None) -> Callable[..., None]:
    return getattr(extension().instruction_sets[instruction_set or instruction_sets()[0]], name)


@functools.cache
def extension() -> ModuleType:
    """The compiled module, or an error that says how to build it."""
    try:
        # After torch, so that both use the OpenMP runtime that torch has loaded.
        from megatron import _native
    except ImportError as error:
        raise UserError(f"{error}: {NOT_BUILT}") from error
    if getattr(_native, "interface", None) != _INTERFACE:
        raise UserError(OUTDATED)
    return _native
