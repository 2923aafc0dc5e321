"""Launches Triton kernels without the tens of microseconds that its own dispatch takes.

Triton works out at each call which of a kernel's binaries suits the arguments. Here that is left to
it only the first time. Afterwards the binary is found by a key that says at least as much as
Triton's does: each tensor's dtype and alignment, and each value that it may have compiled in.
"""

from collections.abc import Callable
from typing import Any

import triton
from torch import Tensor

#: Rows of many lengths give a kernel many keys, which must not pile up for ever.
_MOST_KEYS = 1 << 14
_UNSPECIALISED = {float, type(None)}


def binaries_of(kernel: Any) -> "Binaries":
    if (binaries := _BINARIES.get(kernel.fn)) is None:
        binaries = _BINARIES[kernel.fn] = Binaries(kernel)
    return binaries


class Binaries:
    """Those that Triton has built of one kernel. They run on the current stream."""

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel
        self._binaries: dict[tuple[object, ...], Callable[[int, list[object]], None]] = {}

    def launch(
        self, programs: int, warps: int, constants: dict[str, Any], *args: Any, **named: Any
    ) -> None:
        options = constants | named if named else constants
        key: list[object] = [warps, *options.items()]
        values = _with_addresses(args, key)
        if binary := self._binaries.get(tuple(key)):
            return binary(programs, values)
        # Fused multiply-adds are Triton's default only up to 3.9, which warns unless told.
        options = {"enable_fp_fusion": True, **options}
        compiled = self._kernel[(programs,)](*args, num_warps=warps, **options)
        if compiled is not None:  # The interpreter has no binaries.
            if len(self._binaries) >= _MOST_KEYS:
                self._binaries.clear()
            rest = [options[name] for name in self._kernel.arg_names[len(args) :]]
            self._binaries[tuple(key)] = _bind(compiled, rest)
        return None


def _with_addresses(args: tuple[Any, ...], key: list[object]) -> list[object]:
    """The arguments with an address for each tensor. What picks the binary is added to `key`."""
    values: list[object] = []
    for arg in args:
        kind = type(arg)
        if kind is int:
            key.append(arg)
        elif kind in _UNSPECIALISED:
            key.append(kind)
        elif isinstance(arg, Tensor):
            key.append(arg.dtype)
            arg = arg.data_ptr()
            key.append(arg & 15)
        elif kind is tuple:
            key.append(len(arg))
            arg = tuple(_with_addresses(arg, key))
        else:
            key.append(arg)
        values.append(arg)
    return values


def _bind(compiled: Any, rest: list[object]) -> Callable[[int, list[object]], None]:
    """Calls the binary as torch's own compiler does, without Triton's profiling hooks."""
    driver = triton.runtime.driver.active
    device, stream_of = driver.get_current_device(), driver.get_current_stream
    run, function, metadata = compiled.run, compiled.function, compiled.packed_metadata

    def launch(programs: int, values: list[object]) -> None:
        run(programs, 1, 1, stream_of(device), function, metadata, None, None, None, *values, *rest)

    return launch


_BINARIES: dict[object, Binaries] = {}
