"""Launches Triton kernels without the tens of microseconds that its own dispatch takes.

Triton works out at each call which of a kernel's binaries suits the arguments. Here that is left to
it only the first time. Afterwards the binary is found by a key that says at least as much as
Triton's does: the arguments' types, each tensor's dtype and alignment, and each value that it may
have compiled in. A count of `rows` that it does not specialise on is left out, since under expert
parallelism every micro-batch has another. Kernels number rows in 32 bits, so its type is fixed.
"""

import functools
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import triton
from torch import Tensor

#: Rows of many lengths give a kernel many keys, which must not pile up for ever.
_MOST_KEYS = 1 << 14

_Binary = Callable[[int, list[object]], None]


def launcher(kernel: Any, programs: int, warps: int, **constants: Any) -> Callable[..., None]:
    """The kernel, ready to be called with its arguments. It runs on the current stream."""
    key = kernel.fn, warps, *constants.items()
    if (variant := _VARIANTS.get(key)) is None:
        variant = _VARIANTS[key] = _Variant(kernel, {"num_warps": warps, **constants})
    return functools.partial(variant.launch, programs)


class _Variant:
    """The binaries that Triton has built of one kernel with one set of options."""

    def __init__(self, kernel: Any, options: dict[str, Any]) -> None:
        # Fused multiply-adds are Triton's default only up to 3.9, which warns unless told.
        self._kernel, self._options = kernel, {"enable_fp_fusion": True, **options}
        self._binaries: dict[tuple[object, ...], _Binary] = {}
        is_free = "rows" in getattr(kernel, "do_not_specialize", ())
        self._rows = kernel.arg_names.index("rows") if is_free else None

    def launch(self, programs: int, *args: Any, **named: Any) -> None:
        key: list[object] = [*named.items()]
        values = _with_addresses(args, key, self._rows)
        if binary := self._binaries.get(tuple(key)):
            return binary(programs, values)
        options = self._options | named
        compiled = self._kernel[(programs,)](*args, **options)
        if compiled is not None:  # The interpreter has no binaries.
            if len(self._binaries) >= _MOST_KEYS:
                self._binaries.clear()
            rest = [options[name] for name in self._kernel.arg_names[len(args) :]]
            self._binaries[tuple(key)] = _bind(compiled, rest)
        return None


class _Form(NamedTuple):
    """How to read arguments of certain types, without asking each what it is."""

    tensors: Sequence[int]
    tuples: Sequence[int]
    #: For each argument, whether its value may be compiled in.
    is_keyed: Sequence[bool]


@functools.cache
def _form(kinds: tuple[type, ...], rows: int | None) -> _Form:
    unkeyed = tuple, float, type(None)
    return _Form(
        [place for place, kind in enumerate(kinds) if issubclass(kind, Tensor)],
        [place for place, kind in enumerate(kinds) if kind is tuple],
        [
            not (issubclass(kind, Tensor) or kind in unkeyed or place == rows)
            for place, kind in enumerate(kinds)
        ],
    )


def _with_addresses(
    args: tuple[Any, ...], key: list[object], rows: int | None = None
) -> list[object]:
    """The arguments with an address for each tensor. What picks the binary is added to `key`."""
    values, form = list(args), _form(tuple(map(type, args)), rows)
    key += id(form), *compress(args, form.is_keyed)
    for place in form.tensors:
        tensor = args[place]
        values[place] = address = tensor.data_ptr()
        key += tensor.dtype, address & 15
    for place in form.tuples:
        values[place] = tuple(_with_addresses(args[place], key))
    return values


def _bind(compiled: Any, rest: list[object]) -> _Binary:
    """Calls the binary as torch's own compiler does, without Triton's profiling hooks."""
    driver = triton.runtime.driver.active
    device, stream_of = driver.get_current_device(), driver.get_current_stream
    run, function, metadata = compiled.run, compiled.function, compiled.packed_metadata

    def launch(programs: int, values: list[object]) -> None:
        run(programs, 1, 1, stream_of(device), function, metadata, None, None, None, *values, *rest)

    return launch


_VARIANTS: dict[tuple[object, ...], _Variant] = {}
