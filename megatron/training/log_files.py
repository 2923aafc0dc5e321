"""A run's logs, none of which may end it: a full disk costs their lines, and not the run's work."""

import codecs
import contextlib
import errno
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from megatron.config.errors import UserError
from megatron.config.notices import log

#: These are the disk's faults. Any other error at the start is a mistake in a path.
_DISK_FAULTS = errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.ESTALE
#: A log's first row lies within this many bytes of its start.
_HEAD = 1 << 20
_ROW_START = b'{"iteration":'
_STANDARD_OUTPUTS = Path("/dev/stdout"), Path("/dev/stderr")


@contextlib.contextmanager
def despite_disk_faults(what: object) -> Iterator[None]:
    """A context to set a log up in. A path that can never be written is still refused."""
    try:
        yield
    except OSError as error:
        if error.errno not in _DISK_FAULTS:
            raise
        tell_failure(what, error)


def refuse_other_contents(path: Path, flag: str, second_key: str) -> None:
    """Refuses a file that holds something but no rows of this log, such as the run's own data."""
    if not path.is_file() or _is_standard_output(path):
        return
    with despite_disk_faults(path), path.open("rb") as file:
        # A node's crash can leave zeros, or the first row unfinished.
        head = file.read(_HEAD).removeprefix(codecs.BOM_UTF8).strip(b"\0 \r\n")
        is_unfinished = b"}" not in head and _ROW_START.startswith(head[: len(_ROW_START)])
        row = rb'(?m)^%b ?\d+, ?"%b"' % (re.escape(_ROW_START), second_key.encode())
        if not (is_unfinished or re.search(row, head)):
            raise UserError(
                f"{flag} is a log that the run writes, but {path} holds something else. "
                "Name a new file."
            )


def _is_standard_output(path: Path) -> bool:
    return any(each.exists() and each.samefile(path) for each in _STANDARD_OUTPUTS)


def tell_failure(what: object, error: Exception) -> None:
    cause = error.strerror if isinstance(error, OSError) and error.strerror else error
    log.error(f"Cannot write {what} ({cause}). The run goes on without those records.")


class LogFile:
    """A file that takes each record whole or not at all. It goes on once there is room again."""

    def __init__(self, path: Path) -> None:
        self._path, self._has_told = path, True
        self._file: IO[bytes] | None = None
        with despite_disk_faults(path):
            self._open()
            self._has_told = False

    def append(self, record: bytes) -> bool:
        """Returns whether it was written."""
        written = 0
        try:
            file = self._open()
            while written < len(record):
                written += file.write(record[written:])
        except OSError as error:
            if written:
                with contextlib.suppress(OSError):
                    file.truncate(file.tell() - written)
            if not self._has_told:
                tell_failure(self._path, error)
            self._has_told = True
        return written == len(record)

    def close(self) -> None:
        if self._file:
            with contextlib.suppress(OSError):  # NFS reports a failed write once more.
                self._file.close()

    def _open(self) -> IO[bytes]:
        if self._file is None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._file = self._path.open("ab", buffering=0)
        return self._file
