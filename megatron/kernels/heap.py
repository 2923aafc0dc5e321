"""Keeps a CPU training loop from paying for its memory again at every step, or twice over."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from megatron.kernels.native import describe, extension

_ALIGNMENT = 64
#: In bytes. For smaller tensors the detour costs several percent of a step.
_LARGE = 4 << 20


def keep_freed_memory() -> bool:
    """Have this process reuse freed memory instead of returning it to the operating system.

    By default glibc unmaps a large tensor when it is freed, and the next one faults in every page
    anew. Returns False where the C library is another.
    """
    return extension().keep_freed_memory()


def allocate(
    like: Tensor, shape: Sequence[int] | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    """An empty, contiguous tensor, not a scalar, that fits the hole of a freed one of its size.

    torch's do not: glibc's aligned allocation looks for a larger block than it later frees, so
    the heap outgrows its tensors by a third. NumPy calls plain malloc.
    """
    shape, dtype = like.shape if shape is None else shape, dtype or like.dtype
    size = math.prod(shape) * dtype.itemsize
    if size < _LARGE or describe(like) is None:
        return like.new_empty(*shape, dtype=dtype)  # torch parses a tuple more slowly.
    block = np.empty(size + _ALIGNMENT, np.uint8)
    start = -block.ctypes.data % _ALIGNMENT
    return torch.from_numpy(block[start : start + size]).view(dtype).view(shape).detach()
