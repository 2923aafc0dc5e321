"""Work on a thread that may wait for ever on a dead rank, and so must not hold up the exit."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def in_background(work: Callable[[], T], name: str) -> Future[T]:
    outcome: Future[T] = Future()
    # The work is let go before its outcome is told. A thread that frees tensors while Python exits
    # aborts the process.
    pending = [work]

    def run() -> None:
        try:
            outcome.set_result(pending.pop()())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name=name, daemon=True).start()
    return outcome
