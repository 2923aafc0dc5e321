"""The share of a CPU's training step that lies outside the kernels: Python and autograd.

One thread runs that while the others idle. It is whatever remains of a step of the small model
without the C++ kernels and torch's matrix products, so small ATen operations count as Python.
"""

import argparse
import contextlib
import functools
import os
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.training.contenders import OURS, flags_of
from benchmarks.training.scenarios import CPU, Scenario
from benchmarks.turns import ratio_with_range, started, take_turns


class Gaps:
    """The seconds between kernels, by the kernels before and after."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self.seconds: Counter[tuple[str, str]] = Counter()
        self._last, self._since = "start", time.perf_counter()

    def around(self, name: str, kernel: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any) -> Any:
            self.seconds[self._last, name] += time.perf_counter() - self._since
            result = kernel(*arguments)
            self._last, self._since = name, time.perf_counter()
            return result

        return timed


def contend(checkout: Path, scenario: Scenario, driver: Connection) -> None:
    sys.path.insert(0, str(checkout))
    import torch

    from megatron.config.flags.command_line import read_request
    from megatron.kernels import native
    from megatron.training.job import run_job
    from megatron.training.loop import Trainer

    gaps, ours = Gaps(), next(iter(native.extension().instruction_sets.values()))
    kernels = [(ours, name) for name in dir(ours) if not name.startswith("_")]
    kernels += [(torch.Tensor, "__matmul__"), (torch.Tensor, "addmm_")]
    for home, name in *kernels, (torch.nn.functional, "linear"):
        setattr(home, name, gaps.around(name, getattr(home, name)))

    def work(job: Any, world: Any) -> None:
        iterations = Trainer(job, world).iterations()
        while driver.recv():
            start = time.perf_counter()
            gaps.restart()
            gaps.around("end", lambda _: None)(next(iterations))
            driver.send((time.perf_counter() - start, gaps.seconds))

    run_job(read_request(flags_of(scenario), os.environ), work)


def main() -> None:
    from benchmarks.training.__main__ import with_data

    parser = argparse.ArgumentParser("python -m benchmarks.python_share", description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--baseline", type=Path, help="another built checkout, to run in turns")
    parser.add_argument("--gaps", action="store_true", help="list where that time goes")
    options = parser.parse_args()
    checkouts = {OURS: Path(__file__).parents[1], "baseline": options.baseline}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        scenario = with_data(CPU["small"], Path(folder))
        lines = {
            name: stack.enter_context(started(functools.partial(contend, path, scenario)))
            for name, path in checkouts.items()
            if path
        }
        turns = take_turns(lines, options.rounds)
    steps = {name: [seconds for [(seconds, _)] in each] for name, each in turns.items()}
    for name, each in turns.items():
        shares = [gaps.total() / seconds for [(seconds, gaps)] in each]
        ratio = f", {ratio_with_range(steps[name], steps[OURS])} ours" * (name != OURS)
        print(
            f"{name:12}{median(shares):.1%} ({min(shares):.1%} to {max(shares):.1%}) "
            f"of a step of {median(steps[name]):.2f} s{ratio}"
        )
    if options.gaps:
        total = sum((gaps for [(_, gaps)] in turns[OURS]), Counter())
        for (before, after), seconds in total.most_common():
            print(f"{1e3 * seconds / options.rounds:7.1f} ms  {before} to {after}")


if __name__ == "__main__":
    main()
