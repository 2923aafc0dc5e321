"""A run's logs, none of which may end it: a full disk costs their lines, and not the run's work."""

import contextlib
import errno
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, TextIO, cast

from megatron.config.errors import describe
from megatron.config.notices import log

#: These are the disk's faults. Any other error at the start is a mistake in a path.
_DISK_FAULTS = errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.ESTALE


@contextlib.contextmanager
def despite_disk_faults(what: object) -> Iterator[None]:
    """For setting a log up. A path that can never be written is still refused."""
    try:
        yield
    except OSError as error:
        if error.errno not in _DISK_FAULTS:
            raise
        tell_failure(what, error)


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


@contextlib.contextmanager
def forgiving_streams(outlives_reader: bool) -> Iterator[None]:
    """Meanwhile standard output and error may fill their disk, or lose their terminal.

    Without `outlives_reader`, a closed pipe still ends the run, as after `| head`.
    """
    streams = [_Forgiving(stream, outlives_reader) for stream in (sys.stdout, sys.stderr)]
    out, err = cast(list[TextIO], streams)
    try:
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            yield
    finally:
        for stream in streams:
            stream.discard_if_broken()


class _Forgiving:
    def __init__(self, stream: TextIO, outlives_reader: bool) -> None:
        self._stream, self._outlives_reader = stream, outlives_reader
        self._has_failed = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._forgiving():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._forgiving():
            self._stream.flush()

    def discard_if_broken(self) -> None:
        """Python flushes the stream as it exits, and would then report the run as failed."""
        try:
            self._stream.flush()
        except OSError:
            with Path(os.devnull).open("wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())

    @contextlib.contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if isinstance(error, BrokenPipeError) and not self._outlives_reader:
                raise
            if not self._has_failed:
                self._has_failed = True
                print(
                    f"Cannot print the log ({describe(error)}). The run goes on.", file=sys.stderr
                )
