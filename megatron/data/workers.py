"""An ordered map over worker processes that reads only a little ahead and never hangs.

Each worker has a pipe of its own, so either end sees the other die. The standard pools share one
pipe, on which a worker killed in the middle of a message blocks the parent for ever.
"""

import multiprocessing
import signal
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any, TypeVar

from megatron.config.errors import UserError

Task = TypeVar("Task")
Result = TypeVar("Result")
_TASKS_PER_WORKER = 3


def ordered_map(
    make_function: Callable[[], Callable[[Task], Result]], tasks: Iterable[Task], workers: int
) -> Generator[Result, None, None]:
    """Apply `make_function()`, called once in each worker, to every task."""
    if workers == 1:
        yield from map(make_function(), tasks)
        return
    started: list[_Worker] = []
    idle: SimpleQueue[_Worker] = SimpleQueue()
    pending: deque[Future[Result]] = deque()

    def run(task: Task) -> Result:
        worker = idle.get()
        try:
            return worker.run(task)
        finally:
            idle.put(worker)

    with ThreadPoolExecutor(workers) as threads:
        try:
            for task in tasks:
                if len(started) < workers:
                    started.append(_Worker(make_function))
                    idle.put(started[-1])
                pending.append(threads.submit(run, task))
                if len(pending) == _TASKS_PER_WORKER * workers:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            for worker in started:
                worker.process.kill()
            threads.shutdown(cancel_futures=True)
            for worker in started:
                worker.close()


class _Worker:
    def __init__(self, make_function: Callable[[], Callable[[Any], Any]]) -> None:
        context = multiprocessing.get_context("spawn")  # Forking is unsafe once threads run.
        self._pipe, far_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(make_function, far_end), daemon=True)
        self.process.start()
        far_end.close()

    def run(self, task: Any) -> Any:
        try:
            self._pipe.send(task)
            result = self._pipe.recv()
        except (EOFError, OSError):
            self.process.join()
            raise UserError(
                f"a worker process died (exit code {self.process.exitcode}). If memory ran out, "
                "use fewer --workers or split the longest documents."
            ) from None
        if isinstance(result, Exception):
            raise result
        return result

    def close(self) -> None:
        self.process.join()
        self._pipe.close()


def _serve(make_function: Callable[[], Callable[[Any], Any]], pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    function = None
    with suppress(EOFError, OSError):  # The parent is gone.
        while True:
            task = pipe.recv()
            try:
                function = function or make_function()
                result = function(task)
            except (UserError, OSError) as error:
                result = error
            pipe.send(result)
