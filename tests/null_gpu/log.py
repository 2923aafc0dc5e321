"""Reads the null GPU's log into calls, and follows the small values that the host wrote."""

import bisect
import dataclasses
import itertools
import json
import struct
from pathlib import Path

from tests.null_gpu import triton_ir

#: The kinds of call that occupy the device.
LAUNCHES = "aten", "triton", "gemm", "cudnn", "copy", "memset", "nccl"
_MOST_FOLLOWED = 4096
#: `struct`'s codes for the dtypes of ATen and Triton. Values of any other are not followed.
_CODES = {"Long": "q", "Int": "i", "Double": "d", "Float": "f", "Half": "e", "Bool": "?"}
_CODES |= {"i64": "q", "i32": "i", "i16": "h", "i8": "b", "i1": "?", "f64": "d", "f32": "f"}
_CODES |= {"f16": "e"}


@dataclasses.dataclass
class Buffer:
    """Memory that a call is given. Of a Triton kernel's, only the first element is known."""

    address: int
    bytes: int
    writes: bool
    dtype: str = ""
    shape: list | None = None
    strides: list | None = None
    #: The number of the allocation that it lies in, if the log saw that.
    block: int | None = None
    #: What it held before the call, if copies from the host and fills alone made that.
    data: bytes | None = None

    @property
    def end(self):
        return self.address + self.bytes

    @property
    def value(self):
        """Its first element, if that is known."""
        return _decode(self.data, self.dtype) if self.data and self.dtype in _CODES else None


@dataclasses.dataclass
class Call:
    """A line of the log.

    kind                    name
    aten, gemm, cudnn       the kernel or function; `arguments` are those of `operator`, and the
                            memory that it has allocated so far is "new.0", "new.1" and so on
    triton                  the kernel; `arguments` have the names in its source
    copy                    such as "pinned to device" or "device to pageable"
    nccl                    "init", "all_reduce", "send" and so on
    sync, query             "stream", "event", "device" or "free"
    create                  "stream", "timing event" or "cuDNN plan"
    malloc                  "device" or "pinned"
    load, mark              the kernel; the text
    memset, allocate, record, wait, callback, capture, replay
    """

    kind: str
    name: str
    thread: int
    stream: int | None = None
    #: The graph whose replay issued it, or 0.
    graph: int = 0
    operator: str = ""
    grid: list | None = None
    arguments: dict = dataclasses.field(default_factory=dict)
    #: The other fields, such as an event, or a communicator with its size and rank.
    details: dict = dataclasses.field(default_factory=dict)

    @property
    def buffers(self):
        return {name: each for name, each in self.arguments.items() if isinstance(each, Buffer)}

    def __str__(self):
        return f"{self.kind} {self.operator or self.name}".strip()


class Log(list):
    """A process's calls, in the order of their issue."""

    def of(self, *kinds):
        return Log(call for call in self if call.kind in kinds)

    @property
    def launches(self):
        return Log(call for call in self.of(*LAUNCHES) if call.name != "init")

    @property
    def syncs(self):
        """Where the host waits. A copy to pageable memory does, even if no sync follows."""
        waits, next_kinds = [], {}
        for call in reversed(self):
            # Another thread, such as NCCL's watchdog, may log between a copy and its sync.
            is_synced = next_kinds.get(call.thread) == "sync"
            if call.kind == "sync" or (call.name == "device to pageable" and not is_synced):
                waits.append(call)
            next_kinds[call.thread] = call.kind
        return Log(reversed(waits))

    @property
    def warnings(self):
        """Those that the package has logged since CUDA started, which the harness marks."""
        return [call.name for call in self.of("mark") if call.name.startswith("warning: ")]

    def between(self, first_mark, last_mark):
        marks = {call.name: at for at, call in enumerate(self) if call.kind == "mark"}
        return Log(self[marks[first_mark] + 1 : marks[last_mark]])

    def step(self, number):
        """A training step, of a log that the harness has marked."""
        return self.between(f"begin {number}", f"end {number}")


def read(path):
    return Log(map(Reader().parse, Path(path).read_text().splitlines()))


class Reader:
    """Parses the lines of one log, in order."""

    def __init__(self):
        self._blocks, self._values, self._numbers = _Ranges(), _Ranges(), itertools.count()

    def parse(self, line):
        fields = json.loads(line)
        known = {name: fields.pop(name) for name in Call.__annotations__.keys() & fields.keys()}
        call = Call(**known, details=fields)
        if (call.kind, call.name) == ("replay", "unlogged"):
            raise ValueError("this graph has no arguments: start the log before its capture")
        if call.kind == "triton":
            call.arguments = _triton_arguments(call.name, **fields)
        else:
            call.arguments = {name: _argument(each) for name, each in call.arguments.items()}
        self._follow(call)
        return call

    def _follow(self, call):
        buffers = call.buffers.values()
        for each in buffers:
            if call.kind == "allocate":
                self._blocks.assign(each.address, each.end, next(self._numbers))
            each.block, each.data = self._blocks.at(each.address)[2], self._read(each)
        for each in buffers:
            if each.writes:
                end = self._blocks.at(each.address)[1] if call.kind == "triton" else each.end
                data = _written_by(call, each) if each.bytes <= _MOST_FOLLOWED else None
                self._values.assign(each.address, max(end, each.end), data and (each.address, data))

    def _read(self, buffer):
        data, address = b"", buffer.address
        while address < buffer.end:
            _, end, found = self._values.at(address)
            if not found:
                return None
            data += found[1][address - found[0] : min(end, buffer.end) - found[0]]
            address = end
        return data


class _Ranges:
    """A map from ranges of addresses, in which a new range cuts into the old."""

    def __init__(self):
        self._starts, self._payloads = [0, 1 << 64], [None, None]

    def at(self, address):
        """The start, end and payload of the range. Where there is none, the range is empty."""
        index = bisect.bisect_right(self._starts, address) - 1
        if (payload := self._payloads[index]) is None:
            return address, address, None
        return self._starts[index], self._starts[index + 1], payload

    def assign(self, start, end, payload):
        if start < end:
            low, high = bisect.bisect_left(self._starts, start), bisect.bisect(self._starts, end)
            self._payloads[low:high] = payload, self._payloads[high - 1]
            self._starts[low:high] = start, end


def _written_by(call, target):
    """The bytes that the call leaves in `target`, if they can be told."""
    given = call.arguments
    if call.kind == "copy":
        return bytes.fromhex(call.details.get("data", "")) or given["from"].data
    if call.kind == "memset":
        return bytes([given["value"] & 0xFF]) * target.bytes
    if call.operator == "aten::fill_" and target.dtype in _CODES and _is_dense(target):
        code = _CODES[target.dtype]
        if isinstance(value := given["value"], int) or (isinstance(value, float) and code in "df"):
            return struct.pack(code, value) * (target.bytes // struct.calcsize(code))
    if call.operator == "aten::_foreach_copy_" and _is_dense(target):
        name = next(name for name, each in given.items() if each is target)
        source = given.get(name.replace("self", "src"))
        if source is not target and (source.dtype, source.strides) == (
            target.dtype,
            target.strides,
        ):
            return source.data
    return None


def _is_dense(buffer):
    step = 1
    for stride, size in sorted(zip(buffer.strides or (), buffer.shape or (), strict=True)):
        if size > 1 and stride != step:
            return False
        step *= size
    return buffer.shape is not None


def _argument(value):
    if isinstance(value, dict):
        return Buffer(**value | {"writes": bool(value["writes"])})
    for number in (int, float) if isinstance(value, str) else ():
        try:
            return number(value)
        except ValueError:
            continue
    return {"True": True, "False": False}.get(value, value)


def _triton_arguments(kernel, checksum, parameters):
    arguments, values = {}, map(bytes.fromhex, parameters.split())
    # Triton adds pointers to scratch memory at the end.
    for each, raw in zip(triton_ir.parameters(kernel, checksum), values, strict=False):
        if each.is_pointer:
            size = struct.calcsize(_CODES.get(each.dtype, "b"))
            arguments[each.name] = Buffer(_decode(raw, "i64"), size, each.is_written, each.dtype)
        else:
            arguments[each.name] = _decode(raw, each.dtype) if each.dtype in _CODES else raw
    return arguments


def _decode(data, dtype):
    return struct.unpack_from(_CODES[dtype], data)[0]
