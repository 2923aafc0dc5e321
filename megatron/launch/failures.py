"""One rank's failure makes all the others fail. The user hears of it once."""

import contextlib
import re
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager

from megatron.config.errors import UserError
from megatron.config.launch import is_first_on_machine
from megatron.launch import signals

HOST_MEMORY_ADVICE = (
    "The usual cause is that the host ran out of memory: ask for more, or use fewer ranks on it, "
    "--no-async-save, a smaller --micro-batch-size or --checkpoint-activations."
)
_SECONDS_TO_BE_STOPPED = 5
#: As Gloo, the store, NCCL and our shared memory put it.
_LOST_CONTACT = re.compile(
    r"Connection (was likely )?(closed|reset)|Broken pipe|remote process exited|host has ended"
)


class LostContact(UserError):
    """Another rank has ended. That rank's own error is the better report, where it is known."""


@contextlib.contextmanager
def reported_by_first(local_rank: int) -> Iterator[None]:
    """Let only local rank 0 report an error, for checks that fail alike on a whole machine."""
    try:
        yield
    except Exception:
        if local_rank:
            _await_launcher()
        raise


def reported_once_a_machine(environ: Mapping[str, str]) -> AbstractContextManager[None]:
    """`reported_by_first` for the reading of the flags, before a rank knows its place."""
    return reported_by_first(not is_first_on_machine(environ))


@contextlib.contextmanager
def reported_once(rank: int, is_first_to_fail: Callable[[], bool]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_first_to_fail():
            _await_launcher()
            raise SystemExit(1) from None
        if isinstance(error, RuntimeError) and _LOST_CONTACT.search(str(error)):
            raise LostContact(
                f"rank {rank} has lost contact with another. The launcher's log says how that "
                f"ended. Exit code -9 or 137 means SIGKILL. {HOST_MEMORY_ADVICE}"
            ) from None
        raise


def _await_launcher() -> None:
    """Wait to be stopped: exiting first would have the launcher kill the rank that reports."""
    end = time.monotonic() + _SECONDS_TO_BE_STOPPED
    while time.monotonic() < end:
        time.sleep(0.05)
    if signals.heard() == signal.SIGTERM:
        raise SystemExit(1)
