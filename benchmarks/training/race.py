"""Runs one scenario: who starts with whom, and with which tuning."""

import contextlib
from collections.abc import Callable
from functools import partial

from benchmarks.training.contenders import GEMM, OURS, Turn, contend
from benchmarks.training.scenarios import Scenario
from benchmarks.turns import Lines, peer_tuning, started, take_turns

_WARM_UP_STEPS = 2


def race(
    scenario: Scenario, rounds: int, contend: Callable[..., None] = contend
) -> dict[str, list[Turn]]:
    names, answers = [OURS, *scenario.peers, GEMM], {}
    for heat in [[name] for name in names] if scenario.serial else [names]:
        with contextlib.ExitStack() as stack:
            lines = {name: stack.enter_context(_started(name, scenario, contend)) for name in heat}
            answers |= take_turns(lines, rounds, scenario.steps_a_turn, _WARM_UP_STEPS)
    return {name: list(map(_slowest, turns)) for name, turns in answers.items()}


def _slowest(of_ranks: list[Turn]) -> Turn:
    return Turn(*map(max, zip(*of_ranks, strict=True)))


def _started(
    name: str, scenario: Scenario, contend: Callable[..., None]
) -> contextlib.AbstractContextManager[Lines]:
    is_tuned = not name.startswith(OURS) and "untuned" not in name and scenario.device == "cpu"
    tuning = peer_tuning(scenario.data.parent, scenario.for_speed) if is_tuned else {}
    return started(partial(contend, name, scenario), 1 if name == GEMM else scenario.ranks, tuning)
