"""Hands tensors to the C++ kernels, which see only addresses and trust them."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from types import ModuleType

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from megatron._build import NOT_BUILT
from megatron.config.errors import UserError

FLOATS = torch.float32, torch.bfloat16, torch.float16

#: Address, dtype and strides.
Memory = tuple[int, int, tuple[int, ...]]

# In the order of `Dtype` in csrc/arguments.h.
_DTYPE_NUMBERS = {
    dtype: number
    for number, dtype in enumerate([*FLOATS, torch.float64, torch.int32, torch.int64], start=1)
}

_chosen_set: str | None = None


def instruction_sets() -> list[str]:
    """Those that both this build and this CPU have. Kernels use the first, which is the fastest."""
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


def describe(tensor: Tensor | None) -> Memory | None:
    """The tensor as C++ takes it. One that is only being traced has no memory."""
    if tensor is None or isinstance(tensor, FakeTensor) or tensor.is_meta:
        return None
    if not tensor.is_cpu:
        raise ValueError(f"expected a CPU tensor, got one on {tensor.device}")
    return tensor.data_ptr(), _DTYPE_NUMBERS[tensor.dtype], tensor.stride()


def launch(kernel: str, *arguments: object) -> None:
    """Run a kernel on torch's number of threads, unless its tensors are only being traced."""
    plain = list(arguments)
    for place, argument in enumerate(arguments):
        if isinstance(argument, Tensor):
            plain[place] = describe(argument)
            if plain[place] is None:
                return
    sets = extension().instruction_sets
    extension().set_threads(torch.get_num_threads())
    getattr(sets[_chosen_set or next(iter(sets))], kernel)(*plain)


@functools.cache
def extension() -> ModuleType:
    try:
        # After torch, so that both use the OpenMP runtime that torch has loaded.
        from megatron import _native

        _ = _native.keep_freed_memory  # A build from before a `git pull` may lack it.
    except (ImportError, AttributeError) as error:
        raise UserError(f"{error}: {NOT_BUILT}") from error
    return _native
