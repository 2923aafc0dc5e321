"""Standard output and error, which may fail without ending a run."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO, cast

from megatron.config.errors import describe


@contextlib.contextmanager
def forgiving_streams(outlives_reader: bool) -> Iterator[None]:
    """A context in which both streams may fill their disk, or lose their terminal.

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
