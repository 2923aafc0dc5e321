"""What a Triton kernel's parameters are, from the IR that Triton's cache keeps beside its cubin."""

import functools
import os
import re
import struct
import zlib
from pathlib import Path
from typing import NamedTuple

_VALUE = re.compile(r"%[\w.$-]+")
_WRITE = re.compile(r"tt\.(?:store|atomic_rmw|atomic_cas|descriptor_store)\b[^%]*(%[\w.$-]+)")


class Parameter(NamedTuple):
    name: str
    #: Such as "i64". A pointer's is that of its elements.
    dtype: str
    is_pointer: bool
    is_written: bool


@functools.cache
def parameters(kernel, checksum):
    """Without the constants, which are no parameters of the compiled kernel."""
    for path in Path(os.environ["TRITON_CACHE_DIR"]).glob(f"*/{kernel}.cubin"):
        if _checksum(path) == checksum:
            return parse(path.with_suffix(".ttir").read_text())
    raise LookupError(f"{kernel} is not in TRITON_CACHE_DIR. Read a log as it was written.")


@functools.cache
def _checksum(cubin):
    """Up to the end of the section headers, as in kernels.cpp."""
    elf = cubin.read_bytes()
    start, size, count = struct.unpack_from("<Q10xHH", elf, 0x28)
    return zlib.adler32(elf[: start + size * count])


def parse(ir):
    header, _, body = ir.partition("tt.func public")[2].partition("\n")
    found = re.findall(r"(%[\w.$-]+): (!tt\.ptr<)?(\w+)", header)
    written = _written(body, {name: {name} for name, pointer, _ in found if pointer})
    return [Parameter(name[1:], dtype, bool(ptr), name in written) for name, ptr, dtype in found]


def _written(body, roots):
    """Follows each pointer to the parameters that it may come from."""
    written, results = set(), []
    for line in body.splitlines():
        if store := _WRITE.search(line):
            written |= roots.get(store[1], set())
        defined, operation = re.match(r"\s*(?:(%[^=]*) = )?(.*)", line).groups("")
        for carried, first in re.findall(r"(%[\w.$-]+) = (%[\w.$-]+)", operation):
            roots[carried] = roots.get(first, set())
        sources = set().union(*(roots.get(each, ()) for each in _VALUE.findall(operation)))
        if operation.startswith("scf.yield"):
            roots.update({name: roots[name] | sources for name in results})
        names = _VALUE.findall(defined)
        roots.update(dict.fromkeys(names, set() if operation.startswith("tt.load") else sources))
        if operation.startswith("scf.if"):
            results = names
        elif operation.startswith("tt.atomic"):
            roots.update(dict.fromkeys(names, frozenset()))
    return written
