"""--nproc: ranks forked from one process that has imported torch, which the parent never does."""

import contextlib
import dataclasses
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing import forkserver
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path

from megatron.config.command_line import Request
from megatron.config.errors import UserError, explain

#: A rank that is not the one to report a failure waits this long for its launcher to end it.
SECONDS_TO_BE_STOPPED = 5


class RankCrashed(RuntimeError):
    """A rank raised something unforeseen. The message has its traceback."""


@contextlib.contextmanager
def reported_by_first(local_rank: int) -> Iterator[None]:
    """For checks that fail alike on all ranks of a machine, so that only one of them speaks."""
    try:
        yield
    except Exception:
        time.sleep(SECONDS_TO_BE_STOPPED if local_rank else 0)
        raise


def launch(request: Request, main: Callable[[Request], None]) -> None:
    """Run `main` here or, with --nproc, on each of that many new ranks. It must be picklable."""
    size = request.config.launch.nproc or 1
    if size == 1:
        main(request)
        return
    try:
        pickle.dumps(main)
    except (pickle.PicklingError, AttributeError) as error:
        raise UserError(f"--nproc needs functions at a module's top level: {error}.") from None
    context = multiprocessing.get_context("forkserver")
    _start_fork_server()
    with tempfile.TemporaryDirectory(prefix="megatron-") as folder, contextlib.ExitStack() as stack:
        ranks: dict[Connection, BaseProcess] = {}
        stack.callback(_stop, ranks)
        for rank in range(size):
            place = dataclasses.replace(
                request.launch, rank=rank, local_rank=rank, meeting_file=Path(folder, "store")
            )
            ours, theirs = context.Pipe()
            stack.enter_context(ours)
            arguments = main, dataclasses.replace(request, launch=place), theirs
            with theirs:
                process = context.Process(target=_run_rank, args=arguments, name=f"rank {rank}")
                process.start()
            ranks[ours] = process
        _supervise(ranks)


def _start_fork_server() -> None:
    """It must import this package, and not a `megatron` in the working directory."""
    paths = [str(Path(path).absolute()) for path in sys.path]
    before = os.environ.copy()
    os.environ.update(PYTHONSAFEPATH="1", PYTHONPATH=os.pathsep.join(paths))
    try:
        forkserver.set_forkserver_preload(["megatron.training.rank", "megatron.training.loop"])
        forkserver.ensure_running()
    finally:
        os.environ.clear()
        os.environ.update(before)


def _supervise(ranks: dict[Connection, BaseProcess]) -> None:
    """Each rank sends None or its failure. One that hangs up without a word has died."""
    running = list(ranks)
    while running:
        ready = wait(running)
        outcomes = []
        for line in [line for line in running if line in ready]:
            running.remove(line)
            try:
                outcomes.append(line.recv())
            except EOFError:
                raise _death(ranks[line]) from None
        if failure := next(filter(None, outcomes), None):
            raise failure
    for process in ranks.values():
        process.join()


def _death(process: BaseProcess) -> UserError:
    process.join()
    code = process.exitcode or 0
    if code == -signal.SIGKILL:
        return UserError(
            f"{process.name} was killed by SIGKILL. The usual cause is that the host ran out of "
            "memory: use fewer ranks, a smaller --micro-batch-size or --checkpoint-activations."
        )
    if code < 0:
        return UserError(f"{process.name} was ended by a signal: {signal.strsignal(-code)}.")
    return UserError(
        f"{process.name} exited with status {code}. If a script of yours starts the run, it must "
        'do so under `if __name__ == "__main__":`.'
    )


def _stop(ranks: dict[Connection, BaseProcess]) -> None:
    for process in ranks.values():
        process.kill()
    for process in ranks.values():
        process.join()


def _run_rank(main: Callable[[Request], None], request: Request, parent: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent hears Ctrl-C too, and ends us
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
    outcome: Exception | None = None
    try:
        main(request)
    except BrokenPipeError as error:
        outcome = error
    except (UserError, OSError) as error:
        outcome = UserError(explain(error))
    except Exception:
        outcome = RankCrashed(f"rank {request.launch.rank} failed:\n{traceback.format_exc()}")
    parent.send(outcome)


def _exit_with(parent: Connection) -> None:
    """The parent never writes, so its end becomes readable only by its death."""
    wait([parent])
    os._exit(1)
