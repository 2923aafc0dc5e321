"""The process in which a replica's reward functions run. It imports no torch of its own.

They have its main thread, which libraries that set alarms need. Whether one loops, crashes or exits
there, the rank outlives it, and can save its run.
"""

import asyncio
import faulthandler
import inspect
import json
import os
import signal
import sys
import traceback
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from megatron.config.errors import UserError
from megatron.config.own_code import load_object
from megatron.config.plural import counted
from megatron.launch import signals

WRONG_LENGTH = "returned the wrong length"
#: Sums and squares of such rewards stay finite.
_LARGEST_REWARD = 1e18
_ARGUMENTS = "prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra"


class Call(NamedTuple):
    """Asks for some of the functions, by their numbers."""

    functions: Sequence[int]
    arguments: dict[str, Any]
    seconds: float


class Verdict(NamedTuple):
    """What one function has made of some answers."""

    rewards: list[float | None]
    #: What it gave to `log_metric` and to `log_extra`.
    metrics: list[tuple[str, float]]
    extras: dict[str, list[Any]]


class Fault(NamedTuple):
    """How a function has failed."""

    #: What it did, in words that do not depend on the answers.
    kind: str
    detail: str = ""
    #: The answer that it failed on, if that is known.
    answer: int | None = None


def serve(descriptor: int, references: Sequence[str]) -> None:
    """Is told each stream's columns, and sends None or why it cannot start. Then, for each function
    of a call, it sends its number with None as it starts, and with its outcome as it ends.
    """
    os.set_inheritable(descriptor, False)
    rank, sys.argv[1:] = Connection(descriptor), []
    _outlive_signals()
    tables = rank.recv()
    try:
        functions = [_Function(reference, tables) for reference in references]
    except UserError as error:
        rank.send(str(error))
        return
    rank.send(None)
    # Clients of async functions outlast a call, and are bound to their loop.
    with asyncio.Runner() as runner, Path(os.devnull).open("w") as nowhere:
        while call := _next_call(rank):
            # A rank that was killed cannot end a function that hangs.
            faulthandler.dump_traceback_later(2 * call.seconds + 60, file=nowhere, exit=True)
            _answer(call, functions, rank, runner)
            faulthandler.cancel_dump_traceback_later()


def _outlive_signals() -> None:
    """A signal to the whole job asks it to finish its round. The functions' children still obey."""

    def handle_with(handler: Any) -> None:
        for number in signals.STOPPING:
            signal.signal(number, handler)

    handle_with(lambda *_: None)
    os.register_at_fork(after_in_child=lambda: handle_with(signal.SIG_DFL))
    signals.unblock()


def _next_call(rank: Connection) -> Call | None:
    try:
        return rank.recv()
    except (EOFError, ConnectionError):
        return None


class _Function:
    """A user's function, whose every result or exception becomes a `Verdict` or a `Fault`."""

    def __init__(self, reference: str, tables: Iterable[Sequence[str]]) -> None:
        self._function: Callable[..., Any] = load_object("--reward-function", reference)
        self._path = Path(reference.rpartition(":")[0]).resolve()
        if isinstance(self._function, type) or not callable(self._function):
            raise UserError(f"--reward-function {reference} is no function. Name one.")
        for columns in tables:
            _check_signature(reference, self._function, columns)

    def __call__(self, arguments: dict[str, Any]) -> Verdict | Fault | Awaitable[Verdict | Fault]:
        count, verdict = len(arguments["completions"]), Verdict([], [], {})

        def log_metric(name: str, value: float) -> None:
            verdict.metrics.append((str(name), float(value)))

        def log_extra(column: str, values: Iterable[Any]) -> None:
            plain = json.loads(json.dumps(list(values), default=str))
            verdict.extras.setdefault(str(column), []).extend(plain)

        async def awaited(result: Awaitable[Any]) -> Verdict | Fault:
            try:
                return _checked(await result, count, verdict)
            except BaseException as error:
                return self._raised(error)

        try:
            result = self._function(
                **arguments | {"log_metric": log_metric, "log_extra": log_extra}
            )
            return (
                awaited(result) if inspect.isawaitable(result) else _checked(result, count, verdict)
            )
        except BaseException as error:  # An answer that is run as code may call sys.exit.
            return self._raised(error)

    def _raised(self, error: BaseException) -> Fault:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [each.lineno for each in frames if each.filename == str(self._path)]
        where = f" in line {lines[-1]}" if lines else ""
        return Fault(f"raised {type(error).__name__}{where}", f"{error!s:.500}")


def _check_signature(reference: str, function: Callable[..., Any], columns: Sequence[str]) -> None:
    try:
        signature = inspect.signature(function, follow_wrapped=False)
        signature.bind(**dict.fromkeys([*_ARGUMENTS, *columns]))
    except ValueError:  # A compiled function may not tell its signature.
        return
    except TypeError as error:
        given = ", ".join(map(repr, dict.fromkeys(columns))) or "none"
        raise UserError(
            f"--reward-function {reference} cannot be called: {error}. It must end in **kwargs, "
            f"and can ask for {', '.join(_ARGUMENTS)} and the records' other fields: {given:.300}."
        ) from None


def _answer(
    call: Call, functions: Sequence[_Function], rank: Connection, runner: asyncio.Runner
) -> None:
    """The plain functions run in turn, and then the async ones together."""
    waiting = {}
    for number in call.functions:
        rank.send((number, None))
        if inspect.isawaitable(outcome := functions[number](call.arguments)):
            waiting[number] = outcome
        else:
            rank.send((number, outcome))

    async def finish(number: int) -> None:
        rank.send((number, None))
        rank.send((number, await waiting[number]))

    async def finish_all() -> None:
        await asyncio.gather(*map(finish, waiting))

    if waiting:
        runner.run(finish_all())


def _checked(result: Any, count: int, verdict: Verdict) -> Verdict | Fault:
    values = result.tolist() if hasattr(result, "tolist") else result
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        return Fault("returned no list of rewards", f"{result!r:.100}")
    if len(values := list(values)) != count:
        detail = f"{counted(len(values), 'reward')} for {counted(count, 'answer')}"
        return Fault(WRONG_LENGTH, detail)
    for number, value in enumerate(values):
        is_number = hasattr(value, "__float__") and not isinstance(value, str)
        if not (value is None or (is_number and abs(float(value)) <= _LARGEST_REWARD)):
            detail = f"a reward is None or a number within {_LARGEST_REWARD:g} of 0"
            return Fault(f"returned {value!r:.100}", detail, number)
    return verdict._replace(rewards=[value if value is None else float(value) for value in values])
