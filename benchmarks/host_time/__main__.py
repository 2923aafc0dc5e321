"""The host's time to issue a GPU's work on a null GPU, in turns with PyTorch and megatron-core.

It needs torch's CUDA build, which `make bench-host` installs. The null GPU's launches cost nothing,
so the driver's few microseconds for each are in no figure.
"""

import argparse
import contextlib
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from benchmarks.host_time import contenders
from benchmarks.host_time.cases import CASES, GPT2
from benchmarks.host_time.contenders import Setup, Turn
from benchmarks.training.contenders import OURS
from benchmarks.turns import ratio_with_range, started, take_turns
from tests.null_gpu.build import ROOT, environment, obstacle

_LAUNCHES = "launches"
_WARM_UP = 3

Contenders = Mapping[str, Callable[[Connection], None]]


def main() -> None:
    options = _parse()
    if reason := obstacle():
        sys.exit(f"There is no null GPU here: {reason}.")
    checkouts = {OURS: ROOT} | ({"baseline": options.baseline} if options.baseline else {})
    clock = time.process_time if options.cpu_time else time.perf_counter
    with tempfile.TemporaryDirectory() as folder:
        data = _write_tokens(Path(folder))
        for name in options.cases:
            case = CASES["gpt2" if name == _LAUNCHES else name]
            setups = {who: Setup(case, data, clock, path) for who, path in checkouts.items()}
            if name == _LAUNCHES:
                counting = {who: partial(contenders.launches, each) for who, each in setups.items()}
                _report_launches(_race(counting))
            elif options.profile:
                _race({OURS: partial(contenders.profile, setups[OURS])})
            else:
                racers = {who: partial(contenders.ours, each) for who, each in setups.items()}
                if case.flags is None:
                    racers["PyTorch, eager"] = partial(contenders.plain_pytorch, setups[OURS])
                if case.unit != "token":
                    racers["megatron-core"] = partial(contenders.megatron_core, setups[OURS])
                turns = _race(racers, options.rounds, case.turn)
                _report_times(f"{case.title}: ms a {case.unit}", turns)


def _parse() -> argparse.Namespace:
    names = [*CASES, _LAUNCHES]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.host_time", description=__doc__)
    parser.add_argument("cases", nargs="*", default=names, help=f"of {', '.join(names)}")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--baseline", type=Path, help="a built checkout before a small change")
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is busy")
    parser.add_argument("--profile", action="store_true", help="show where our time goes instead")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(names):
        parser.error(f"there is no case {min(unknown)}. Choose from {', '.join(names)}.")
    if options.baseline and not any(options.baseline.glob("megatron/_native*.so")):
        parser.error(f"run `python setup.py build_ext --inplace` in {options.baseline} first.")
    return options


def _write_tokens(folder: Path) -> Path:
    from megatron.data.indexed import write_dataset

    documents = np.random.default_rng(0).integers(GPT2.vocabulary, size=(1000, 2000))
    write_dataset(folder / "tokens", documents.tolist())
    return folder / "tokens"


def _race(racers: Contenders, rounds: int = 1, steps: int = 1) -> dict[str, list[Any]]:
    # Otherwise a contender's idle threads spin on into the next one's turn.
    tuning = {**environment(), "OMP_WAIT_POLICY": "PASSIVE"}
    with contextlib.ExitStack() as stack:
        lines = {
            name: stack.enter_context(started(contend, tuning=tuning))
            for name, contend in racers.items()
        }
        turns = take_turns(lines, rounds, steps, _WARM_UP)
    return {name: [answer for [answer] in each] for name, each in turns.items()}


def _report_times(title: str, turns: Mapping[str, list[Turn]]) -> None:
    print(f"\n{title}\n{'':16}{'median':>9}{'least':>9}  {'block: F':>8}{'B':>7}  {OURS} / this")
    ours = [turn.seconds for turn in turns[OURS]]
    for name, each in turns.items():
        seconds, *passes = zip(*each, strict=True)
        forward, backward = (f"{1e3 * median(p):.3f}" if any(p) else "" for p in passes)
        print(
            f"{name:16}{1e3 * median(seconds):9.2f}{1e3 * min(seconds):9.2f}  "
            f"{forward:>8}{backward:>7}  {ratio_with_range(ours, seconds) * (name != OURS)}",
            flush=True,
        )


def _report_launches(turns: Mapping[str, list[Any]]) -> None:
    print("\nGPT-2 124M: launches in a micro-batch")
    for name, [counts] in turns.items():
        kinds = ", ".join(f"{count} {kind}" for kind, count in counts.most_common())
        print(f"{name:16}{counts.total():9}  {kinds}", flush=True)


if __name__ == "__main__":
    main()
