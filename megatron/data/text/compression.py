"""Decompresses input files as they are read."""

import gzip
import importlib
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from megatron.config.errors import UserError
from megatron.data.text.inputs import InputFile

_ZSTD_STEP = 4096  # The library cannot limit its output, so we limit its input.
_ZSTD_WINDOW = 2**31  # Corpora made with `zstd --long=31` need it.


def import_extra(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError:
        package = name.partition(".")[0]
        raise UserError(f"this input needs {package}. Run `pip install {package}`.") from None


@contextmanager
def decompressed(file: InputFile, raw: io.BufferedIOBase) -> Iterator[io.BufferedIOBase]:
    try:
        if file.compression == "gzip":
            yield gzip.GzipFile(fileobj=raw)
        elif file.compression == "zstd":
            yield io.BufferedReader(_ZstdReader(raw))
        else:
            yield raw
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UserError(
            f"{file.path} is not whole {file.compression} data ({error}). Fetch it again."
        ) from None


class _ZstdReader(io.RawIOBase):
    """zstandard's own stream reader takes a file that was cut short for a whole one."""

    def __init__(self, raw: io.BufferedIOBase) -> None:
        self._pieces = _zstd_pieces(raw)
        self._pending = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._pending = self._pending or memoryview(next(filter(None, self._pieces), b""))
        count = min(len(buffer), len(self._pending))
        buffer[:count], self._pending = self._pending[:count], self._pending[count:]
        return count


def _zstd_pieces(raw: io.BufferedIOBase) -> Iterator[bytes]:
    zstandard = import_extra("zstandard")
    decompressor = zstandard.ZstdDecompressor(max_window_size=_ZSTD_WINDOW)
    data = raw.read(_ZSTD_STEP)
    while data:
        frame = decompressor.decompressobj()
        while not frame.eof:
            if not data:
                raise EOFError("it ends inside a frame")
            try:
                yield frame.decompress(data)
            except zstandard.ZstdError as error:
                raise EOFError(error) from None
            data = frame.unused_data or raw.read(_ZSTD_STEP)
