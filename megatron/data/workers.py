"""An ordered map over worker processes that reads only a little ahead and never hangs.

Each worker has a pipe of its own, so either end sees the other die. The standard pools share one
pipe, on which a worker killed in the middle of a message blocks the parent for ever.
"""

import mmap
import multiprocessing
import pickle
import signal
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any, TypeVar

from megatron.config.errors import UserError

Task = TypeVar("Task")
Result = TypeVar("Result")
_TASKS_PER_WORKER = 3
_SHARED_BYTES = 16 << 20


@contextmanager
def ordered_map(
    function: Callable[[Task], Result], tasks: Iterable[Task], workers: int
) -> Iterator[Iterator[Result]]:
    """Gives the function's result for each task.

    The workers are forked on entry, so that they need load nothing again. Enter it before starting
    a thread or taking a lock.
    """
    if workers == 1:
        yield map(function, tasks)
        return
    started: list[_Worker] = []
    idle: SimpleQueue[_Worker] = SimpleQueue()

    def run(task: Task) -> Result:
        worker = idle.get()
        try:
            return worker.run(task)
        finally:
            idle.put(worker)

    threads = ThreadPoolExecutor(workers)
    try:
        for _ in range(workers):
            started.append(_Worker(function, started))
            idle.put(started[-1])
        yield _in_order((threads.submit(run, task) for task in tasks), _TASKS_PER_WORKER * workers)
    finally:
        for worker in started:
            worker.process.kill()
        threads.shutdown(cancel_futures=True)
        for worker in started:
            worker.close()


def _in_order(futures: Iterable[Future[Result]], ahead: int) -> Iterator[Result]:
    pending: deque[Future[Result]] = deque()
    for future in futures:
        pending.append(future)
        if len(pending) == ahead:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


class _Channel:
    """One end of a pipe whose ends take turns. What fits goes through shared memory instead."""

    def __init__(self, pipe: Connection, shared: mmap.mmap) -> None:
        self.pipe, self._shared = pipe, shared

    def send(self, message: Any) -> None:
        self._shared.seek(0)
        try:
            pickle.dump(message, self._shared, protocol=5)
        except ValueError:  # It is too large.
            self.pipe.send([message])
        else:
            self.pipe.send([])

    def receive(self) -> Any:
        if piped := self.pipe.recv():
            return piped[0]
        return pickle.loads(self._shared)


class _Worker:
    def __init__(self, function: Callable[[Any], Any], elders: list["_Worker"]) -> None:
        context, shared = multiprocessing.get_context("fork"), mmap.mmap(-1, _SHARED_BYTES)
        self._channel, far_end = (_Channel(end, shared) for end in context.Pipe())
        inherited = [worker._channel.pipe for worker in (*elders, self)]
        self.process = context.Process(
            target=_serve, args=(function, far_end, inherited), daemon=True
        )
        self.process.start()
        far_end.pipe.close()

    def run(self, task: Any) -> Any:
        try:
            self._channel.send(task)
            result = self._channel.receive()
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
        self._channel.pipe.close()


def _serve(function: Callable[[Any], Any], channel: _Channel, inherited: list[Connection]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    for pipe in inherited:  # While any process holds the parent's ends, its death goes unseen.
        pipe.close()
    with suppress(EOFError, OSError):  # The parent is gone.
        while True:
            task = channel.receive()
            try:
                result = function(task)
            except (UserError, OSError) as error:
                result = error
            channel.send(result)
