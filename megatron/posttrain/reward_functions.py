"""Calls a user's reward functions as TRL does, and finds the record on which one has failed."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import time
import weakref
from collections.abc import Sequence
from multiprocessing.connection import Connection
from types import SimpleNamespace
from typing import Any, NamedTuple

from megatron.config.errors import UserError
from megatron.config.plural import counted, first_few
from megatron.data.files import JSON
from megatron.launch import signals
from megatron.parallel.heartbeat import Heartbeat
from megatron.posttrain.questions import Question
from megatron.posttrain.reward_process import WRONG_LENGTH, Call, Fault, Verdict
from megatron.training.algorithm import StepAbandoned

_START = """
import sys
descriptor, paths, *references = sys.argv[1:]
sys.path[:] = paths.split("\\n")
from megatron.posttrain.reward_process import serve
serve(int(descriptor), references)
"""
_SECONDS_TO_EXIT, _SECONDS_A_BEAT = 1, 0.2


class Answer(NamedTuple):
    """An answer as the functions see it."""

    question: Question
    #: Without special tokens.
    text: str
    ids: list[int]

    @property
    def completion(self) -> str | list[JSON]:
        is_chat = isinstance(self.question.prompt, list)
        return [{"role": "assistant", "content": self.text}] if is_chat else self.text


class RewardFunctions:
    """The functions of --reward-function, in a process that ends with this object."""

    def __init__(
        self,
        references: Sequence[str],
        tables: Sequence[Sequence[str]],
        seconds: float,
        heartbeat: Heartbeat,
    ) -> None:
        """`tables` has the columns of each stream whose answers they will judge."""
        self._references, self._tables = references, tables
        self._seconds, self._heartbeat = seconds, heartbeat
        self._start()

    def __call__(self, answers: Sequence[Answer], state: SimpleNamespace) -> list[Verdict]:
        """Each function's verdict. `state` is what they get as `trainer_state`."""
        numbers = range(len(self._references))
        outcomes = self._call(numbers, answers, state)
        for number, outcome in outcomes.items():
            if isinstance(outcome, Fault):
                raise self._failure(number, outcome, answers, state)
        return [each for n in numbers if isinstance(each := outcomes[n], Verdict)]

    def _start(self) -> None:
        self._line, theirs = multiprocessing.Pipe()
        words = str(theirs.fileno()), "\n".join(sys.path), *self._references
        with theirs, signals.blocked():
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", _START, *words],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._stop = weakref.finalize(self, _stop, self._process, self._line)
        try:
            self._line.send(self._tables)
            problem = self._line.recv()
        except (EOFError, ConnectionError):
            problem = "a file of --reward-function ended its process while it was loaded. Mend it."
        if problem:
            self._stop()
            raise UserError(problem)

    def _call(
        self, functions: Sequence[int], answers: Sequence[Answer], state: SimpleNamespace
    ) -> dict[int, Verdict | Fault]:
        """The outcomes up to the first fault."""
        outcomes, started = dict[int, Verdict | Fault](), [functions[0]]
        deadline = time.monotonic() + self._seconds
        try:
            self._line.send(Call(functions, _arguments(answers, state), self._seconds))
            while len(outcomes) < len(functions):
                number, outcome = self._receive(deadline)
                if outcome is None:
                    started.append(number)
                    continue
                outcomes[number] = outcome
                if isinstance(outcome, Fault):
                    break
            return outcomes
        except TimeoutError:
            fault = Fault(f"did not return within {self._seconds:g} s", "see --reward-timeout")
        except (EOFError, ConnectionError):
            fault = Fault("ended its process")
        unfinished = [number for number in started if number not in outcomes] or started
        return {unfinished[-1]: fault}

    def _receive(self, deadline: float) -> tuple[int, Verdict | Fault | None]:
        while not self._line.poll(_SECONDS_A_BEAT):
            self._heartbeat.beat()  # This wait has a limit of its own, which loses no work.
            if time.monotonic() > deadline:
                raise TimeoutError
        return self._line.recv()

    def _failure(
        self, number: int, fault: Fault, answers: Sequence[Answer], state: SimpleNamespace
    ) -> StepAbandoned:
        self._stop()
        if fault.answer is None:
            with contextlib.suppress(UserError):  # The file may have changed since it was loaded.
                fault = self._narrowed(number, fault, answers, state)
            self._stop()
        if fault.answer is None:
            places = list(dict.fromkeys(each.question.place for each in answers))
            which = f"{counted(len(answers), 'answer')} together, to {first_few(places)}"
        else:
            answer = answers[fault.answer]
            text = answer.text[:200] + "..." * (len(answer.text) > 200)
            which = f"the answer {text!r} to {answer.question.place}"
        detail = f" ({fault.detail})" * bool(fault.detail)
        return StepAbandoned(
            f"the reward function {self._references[number]} {fault.kind}{detail}, on {which}. "
            "Mend the function or the record."
        )

    def _narrowed(
        self, number: int, fault: Fault, answers: Sequence[Answer], state: SimpleNamespace
    ) -> Fault:
        """The fault with its answer, if the function fails in the same way on one alone."""
        self._start()
        deadline = time.monotonic() + self._seconds
        for place, answer in enumerate(answers):
            outcome = self._call([number], [answer], state)[number]
            if isinstance(outcome, Fault) and outcome.kind == fault.kind:
                # Only the whole call's count shows a function that gives one reward a group.
                both = f"{fault.detail}, and {outcome.detail} tried alone"
                detail = both if fault.kind == WRONG_LENGTH else outcome.detail
                return Fault(fault.kind, detail, place)
            if isinstance(outcome, Fault) or time.monotonic() > deadline:
                break
        return fault


def _arguments(answers: Sequence[Answer], state: SimpleNamespace) -> dict[str, Any]:
    questions = [each.question for each in answers]
    return {name: [each.columns[name] for each in questions] for name in questions[0].columns} | {
        "prompts": [each.prompt for each in questions],
        "completions": [each.completion for each in answers],
        "completion_ids": [each.ids for each in answers],
        "trainer_state": state,
    }


def _stop(process: subprocess.Popen[bytes], line: Connection) -> None:
    """An idle process exits by itself. Whatever it has started goes with it."""
    line.close()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_SECONDS_TO_EXIT)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
