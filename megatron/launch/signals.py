"""Signals that ask a run to save and stop. Their state is global, as handlers are."""

import atexit
import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from signal import SIGHUP, SIGINT, SIGTERM, SIGUSR1, Signals

STOPPING = SIGTERM, SIGUSR1, SIGINT, SIGHUP

_heard: list[Signals] = []


def heard() -> Signals | None:
    """The first signal that came while `listening`, if any."""
    return _heard[0] if _heard else None


@contextlib.contextmanager
def listening(at_terminal: bool = True) -> Iterator[None]:
    """Record the stopping signals, which would otherwise end the process."""

    def note(number: int, _frame: object) -> None:
        if at_terminal and number == SIGINT:
            if SIGINT in _heard:
                raise KeyboardInterrupt
            with contextlib.suppress(OSError):
                os.write(2, b"\nSaving after this iteration. Press Ctrl-C again to quit at once.\n")
        _heard.append(Signals(number))

    may_listen = threading.current_thread() is threading.main_thread()
    ignored = {SIGHUP} if signal.getsignal(SIGHUP) == signal.SIG_IGN else set()  # under nohup
    before = {number: signal.signal(number, note) for number in {*STOPPING} - ignored if may_listen}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
            if _heard:  # another, while Python shuts down, would turn a clean stop into a failure
                atexit.register(signal.signal, number, signal.SIG_IGN)
        _heard.clear()


@contextlib.contextmanager
def blocked() -> Iterator[None]:
    """Block the stopping signals. Processes started meanwhile inherit that, as do their forks."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOPPING)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def unblock() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOPPING)
