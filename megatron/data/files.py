"""Small file helpers that the data layer shares."""

import contextlib
import fcntl
import hashlib
import io
import json
import os
import struct
import sys
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from megatron import _native
from megatron.config.errors import UserError
from megatron.config.printable import printable as printable

JSON: TypeAlias = Any

_LONGEST_TEXT = 256 << 20
#: Linux's `struct flock`, for all of a file.
_WRITE_LOCK = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)


def with_ending(prefix: Path, ending: str) -> Path:
    """The prefix plus an ending. Unlike `with_suffix`, this keeps the prefix's dots."""
    return Path(f"{prefix}{ending}")


def digest(value: JSON) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def open_for_seeking(path: Path) -> io.BufferedReader:
    """For small reads here and there. Python's own buffer is a block, megabytes on Lustre."""
    return io.BufferedReader(path.open("rb", 0), 4096)


def map_bytes(path: Path) -> NDArray[np.uint8]:
    with path.open("rb") as file:
        return _native.map_file(file.fileno(), os.fstat(file.fileno()).st_size)


def read_text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_LONGEST_TEXT + 1)
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8. Save it as that.") from None
    if len(text) > _LONGEST_TEXT:
        raise UserError(
            f"{path} has over {_LONGEST_TEXT:,} characters. Split it, or preprocess it."
        )
    return text


def read_json_object(path: Path) -> dict[str, JSON]:
    try:
        value = json.loads(path.read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not UTF-8 JSON ({error}). Restore the file.") from None
    if not isinstance(value, dict):
        raise UserError(f"{path} must hold a JSON object. Check that it is the right file.")
    return value


def flush_to_disk(file: IO[bytes]) -> None:
    """Flush and fsync, without which a crash can leave a renamed file empty."""
    file.flush()
    os.fsync(file.fileno())


def flush_paths(*paths: Path) -> None:
    """`flush_to_disk` for files that are closed, and for folders."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def refresh(folder: Path) -> None:
    """Make an NFS client forget which names it has found missing in a folder."""
    with contextlib.suppress(OSError):
        os.scandir(folder).close()


def lock(file: IO[bytes], *, wait: bool) -> bool:
    """Hold `file` until it is closed or this process dies. False if locks are unsupported.

    Raises BlockingIOError if another holds it and `wait` is off. Afterwards this node sees the
    files that the last holder has left in the same folder.
    """
    try:
        if sys.platform == "linux":  # GPFS keeps `flock` to one node, but shares a record lock.
            fcntl.fcntl(file, fcntl.F_OFD_SETLKW if wait else fcntl.F_OFD_SETLK, _WRITE_LOCK)
        else:
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        raise
    except OSError:  # Lustre and NFS can be mounted without locks.
        return False
    finally:
        refresh(Path(file.name).parent)
    return True
