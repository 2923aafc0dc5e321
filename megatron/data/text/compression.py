"""Decompresses input files as they are read."""

import gzip
import importlib
import io
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from megatron.config.errors import UserError
from megatron.data.text.inputs import InputFile

#: The `zstandard` package would not do: its reader takes a file that was cut short for a whole one.
_ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
_ZSTD_WINDOW_LOG = 31  # Corpora made with `zstd --long=31` need it.


def import_extra(name: str) -> ModuleType:
    """Import an optional dependency, or tell the user to install it."""
    try:
        return importlib.import_module(name)
    except ImportError:
        raise UserError(f"this input needs {name}. Run `pip install {name}`.") from None


@contextmanager
def decompressed(file: InputFile, raw: io.BufferedIOBase) -> Iterator[io.BufferedIOBase]:
    """The content of the open file `raw`. A damaged or cut archive is refused as it is read."""
    stream = raw
    faults: tuple[type[Exception], ...] = ()
    if file.compression == "gzip":
        stream, faults = gzip.GzipFile(fileobj=raw), (EOFError, zlib.error, gzip.BadGzipFile)
    elif file.compression == "zstd":
        zstd = import_extra(_ZSTD)
        options = {zstd.DecompressionParameter.window_log_max: _ZSTD_WINDOW_LOG}
        stream, faults = zstd.ZstdFile(raw, options=options), (EOFError, zstd.ZstdError)
    try:
        yield stream
    except faults as error:
        raise UserError(
            f"{file.path} is not whole {file.compression} data ({error}). Fetch it again."
        ) from None
