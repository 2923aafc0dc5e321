"""Notices. A run's go to standard output, in order with its log lines."""

import io
import logging
import sys

from megatron.config.printable import printable

log = logging.getLogger("megatron")


class _Print(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(printable(record.getMessage()), flush=True)  # the progress bar swaps sys.stdout


def show_notices(level: str) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Notices quote records, in any language.
        sys.stdout.reconfigure(errors="backslashreplace")
    log.setLevel(level.upper())
    log.propagate = False
    if not log.handlers:
        log.addHandler(_Print())


def to_stderr(*notices: str) -> None:
    """Prints past the log: where standard output holds a result, or on a rank that is silent."""
    for notice in notices:
        print(printable(notice), file=sys.stderr, flush=True)
