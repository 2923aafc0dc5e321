"""--nproc: starts a job's ranks on this machine, and restarts them after a failure.

The ranks are forked from a server that has imported torch, so they share one import and the parent
needs none. Each reports its outcome through a pipe, and the first failure kills the others.
"""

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
from collections.abc import Callable
from functools import partial
from multiprocessing import forkserver, resource_tracker
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path

from megatron.config.errors import RankCrashed, UserError, explain
from megatron.config.job import J, Request
from megatron.config.launch import Launch, LaunchConfig
from megatron.config.notices import to_stderr
from megatron.launch import signals
from megatron.launch.failures import HOST_MEMORY_ADVICE, LostContact
from megatron.launch.streams import forgiving_streams

#: The exit status of a rank whose watchdog ends the job, as of `timeout`.
HUNG = 124
_ROOT_CAUSE_SECONDS = 3
#: What the fork server imports. torch would take half a second for the last in the first backward.
_PRELOADED = ["megatron.training.loop", "torch.fx.experimental.symbolic_shapes"]

Main = Callable[[Launch], None]
_Ranks = dict[Connection, BaseProcess]


class RankDied(UserError):
    """A rank was killed or hung. Unlike a user's mistake, a restart may cure it."""


def launch(request: Request[J], main: Callable[[Request[J]], None]) -> None:
    """Calls `main` on each rank of a job, with that rank's own request."""
    config = request.config
    start_ranks(config.launch, request.launch, partial(_placed, request, main), config.saves)


def _placed(request: Request[J], main: Callable[[Request[J]], None], place: Launch) -> None:
    config = request.config
    # What a job without training prints is its result, and no log.
    with forgiving_streams(config.saves) if config.engine.trains else contextlib.nullcontext():
        main(dataclasses.replace(request, launch=place))


def start_ranks(wishes: LaunchConfig, place: Launch, main: Main, saves: bool = False) -> None:
    """Run `main` here or, with --nproc, on each of that many new ranks. It must be picklable."""
    with signals.listening() if saves else contextlib.nullcontext():
        if wishes.nproc and (wishes.nproc > 1 or wishes.max_restarts):
            _run_with_restarts(place, main, saves, wishes.max_restarts)
        else:
            main(place)


def run_apart(main: Main) -> None:
    """Run `main` in one new process. Raises RankDied if that ends without a word."""
    _start_fork_server()
    _run_ranks(Launch(), main, saves=False)


def _run_with_restarts(first: Launch, main: Main, saves: bool, most: int) -> None:
    try:
        pickle.dumps(main)
    except (pickle.PicklingError, AttributeError) as error:
        raise UserError(f"--nproc needs functions at a module's top level: {error}.") from None
    _start_fork_server()
    for restarts in range(most + 1):
        place = dataclasses.replace(first, restarts=first.restarts + restarts)
        try:
            _run_ranks(place, main, saves)
            break
        except (RankDied, RankCrashed, LostContact) as error:
            if restarts == most or signals.heard():
                raise
            with forgiving_streams(outlives_reader=True):
                to_stderr(f"megatron: {error}\nRestart {restarts + 1} of {most}.")


def _start_fork_server() -> None:
    """Start the server so that it imports this package, not one in the working directory."""
    paths = [str(Path(path).absolute()) for path in sys.path]
    before = os.environ.copy()
    os.environ.update(PYTHONSAFEPATH="1", PYTHONPATH=os.pathsep.join(paths))
    try:
        forkserver.set_forkserver_preload(_PRELOADED)
        # Both helpers must outlive a signal to the whole group. Starting the first unblocks some.
        for helper in resource_tracker, forkserver:
            with signals.blocked():
                helper.ensure_running()
    finally:
        os.environ.clear()
        os.environ.update(before)


def _run_ranks(first: Launch, main: Main, saves: bool) -> None:
    context = multiprocessing.get_context("forkserver")
    with tempfile.TemporaryDirectory(prefix="megatron-") as folder, contextlib.ExitStack() as stack:
        ranks: _Ranks = {}
        stack.callback(_stop, ranks)
        for rank in range(first.world_size):
            place = dataclasses.replace(
                first, rank=rank, local_rank=rank, rendezvous_file=Path(folder, "store")
            )
            ours, theirs = context.Pipe()
            stack.enter_context(ours)
            arguments = main, place, saves, theirs
            with theirs:
                process = context.Process(target=_run_rank, args=arguments, name=f"rank {rank}")
                process.start()
            ranks[ours] = process
        _supervise(ranks)


def _supervise(ranks: _Ranks) -> None:
    """Wait for the ranks, and raise the first failure. A closed pipe means a dead rank."""
    running, has_forwarded = list(ranks), False
    lost_contact, deadline = None, float("inf")
    while running and time.monotonic() < deadline:
        if signals.heard() and not has_forwarded:
            has_forwarded = True
            number = signal.SIGTERM if signals.heard() == signal.SIGTERM else signal.SIGUSR1
            with contextlib.suppress(ProcessLookupError):  # one rank's vote is enough
                os.kill(ranks[running[0]].pid or 0, number)
        ready = wait(running, timeout=0.05)
        for pipe in [pipe for pipe in running if pipe in ready]:
            running.remove(pipe)
            try:
                failure = pipe.recv()
            except EOFError:
                failure = _exit_error(ranks[pipe])
            if isinstance(failure, LostContact):
                lost_contact, deadline = failure, time.monotonic() + _ROOT_CAUSE_SECONDS
            elif failure:
                raise failure
    if lost_contact:
        raise lost_contact
    for process in ranks.values():
        process.join()


def _exit_error(process: BaseProcess) -> UserError:
    process.join()
    code = process.exitcode or 0
    if code == -signal.SIGKILL:
        return RankDied(f"{process.name} was killed by SIGKILL. {HOST_MEMORY_ADVICE}")
    if code < 0:
        name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
        return RankDied(f"{process.name} was killed by {name} ({signal.strsignal(-code)}).")
    if code == HUNG:
        return RankDied("the watchdog has ended the job.")
    return RankDied(
        f"{process.name} exited with status {code}. If a script of yours starts the run, it must "
        'do so under `if __name__ == "__main__":`.'
    )


def _stop(ranks: _Ranks) -> None:
    for process in ranks.values():
        process.kill()
    for process in ranks.values():
        process.join()


def _run_rank(main: Main, place: Launch, saves: bool, parent: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent hears Ctrl-C too
    with signals.listening(at_terminal=False) if saves else contextlib.nullcontext():
        signals.unblock()
        threading.Thread(target=_exit_with, args=(parent,), name="watchdog", daemon=True).start()
        parent.send(_failure_of(main, place))


def _failure_of(main: Main, place: Launch) -> Exception | None:
    try:
        main(place)
    except (BrokenPipeError, LostContact) as error:
        return error
    except (UserError, OSError) as error:
        return UserError(explain(error))
    except Exception:
        return RankCrashed(f"rank {place.rank} failed:\n{traceback.format_exc().rstrip()}")
    return None


def _exit_with(parent: Connection) -> None:
    """Exit when the parent dies. It never writes, so only then does its pipe become readable."""
    wait([parent])
    os._exit(1)
