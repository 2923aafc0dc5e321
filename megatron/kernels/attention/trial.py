"""Chooses a run's attention kernels on the card: each candidate is checked, and then timed.

Which kernel is fastest depends on the card, and any of them might be wrong on a new one. So at the
start of a run each candidate gets random inputs of the run's own shape, which makes the binary or
plan that is checked the one that the run gets.

The ranks then sum their failures and times, so that all of them rank the candidates alike.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from megatron.kernels.attention import choice
from megatron.kernels.attention.cases import Case, case_of
from megatron.kernels.attention.kernel import AttentionKernel
from megatron.kernels.attention.problem import Problem

_TIMED_PASSES = 3
#: In clock cycles: about ten milliseconds.
_HEAD_START = 20_000_000
#: What a candidate must gain on the one before it, so that noise seldom changes a choice.
_MARGIN = 1.03


class _Result(NamedTuple):
    kernel: AttentionKernel
    microseconds: int = 0
    #: What is wrong with the kernel, as the end of a sentence.
    fault: str | None = None


def choose_attention(
    problems: Iterable[Problem], sum_over_ranks: Callable[[Tensor], Tensor]
) -> list[str]:
    """Rank each problem's kernels alike on all ranks, and give a notice of each that was dropped.

    All ranks must call it with the same problems, but for their place in a zig-zag. They meet once,
    to sum a small CPU tensor.
    """
    distinct: dict[choice.Variant, Problem] = {}
    for problem in sorted(problems, key=lambda each: (not each.has_backward, -each.zigzag_ranks)):
        distinct.setdefault(problem.variant, problem)
    results = [{each.kernel.name: each for each in _try_all(each)} for each in distinct.values()]
    # Ranks on different cards may have different candidates, so each name has a fixed place.
    table = [[_counts(own.get(name)) for name in choice.NAMES] for own in results]
    totals = sum_over_ranks(torch.tensor(table, dtype=torch.int64)).tolist()

    notices: dict[str, str] = {}
    for variant, own, row in zip(distinct, results, totals, strict=True):
        costs = {}
        for place, (name, (lacks, failures, time)) in enumerate(
            zip(choice.NAMES, row, strict=True)
        ):
            if failures:
                fault = own[name].fault if name in own else None
                notices.setdefault(name, _notice(name, fault or "fails on another rank"))
            elif not lacks:
                costs[name] = time * _MARGIN**place
        choice.rankings[variant] = [
            own[name].kernel for name in sorted(costs, key=costs.__getitem__)
        ]
    choice.dropped.update(notices)
    return list(notices.values())


def _counts(result: _Result | None) -> tuple[int, int, int]:
    """Whether this rank lacks the kernel, whether it failed, and its time."""
    return (1, 0, 0) if result is None else (0, result.fault is not None, result.microseconds)


def _notice(name: str, fault: str) -> str:
    return (
        f"The attention kernel '{name}' {fault}, so a slower one may run instead. Please report "
        "this with the file that `megatron doctor --report FILE` writes."
    )


def _try_all(problem: Problem) -> Iterator[_Result]:
    if not (kernels := choice.candidates(problem.variant, problem.fixed_shape)):
        return
    case = case_of(problem)
    for kernel in kernels:
        is_timed = (fault := case.verdict(kernel).fault) is None and len(kernels) > 1
        yield _Result(kernel, _microseconds(case, kernel) if is_timed else 0, fault)


def _microseconds(case: Case, kernel: AttentionKernel) -> int:
    """The device's time for a pass. It first waits until the host has issued them all."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(_HEAD_START)
    start.record()
    for _ in range(_TIMED_PASSES):
        case.run(kernel)
    end.record()
    end.synchronize()
    return round(1000 * start.elapsed_time(end) / _TIMED_PASSES)
