"""From typing the command to the start of the first step, beside `import torch`."""

import json
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from benchmarks.training.contenders import flags_of
from benchmarks.training.scenarios import Scenario

_SCRIPT = Path(__file__).parents[2] / "pretrain_gpt.py"


def report_launch_time(scenario: Scenario, rounds: int) -> None:
    metrics = scenario.data.with_name("metrics.jsonl")
    once = ["--train-iters", "1", "--log-interval", "1", "--metrics-file", str(metrics)]
    imports, launches = [], []
    for _ in range(rounds):
        imports.append(_seconds_until("done", "-c", "import torch; print('done', flush=True)"))
        logged = _seconds_until(" iteration", str(_SCRIPT), *flags_of(scenario), *once)
        launches.append(logged - json.loads(metrics.read_text().splitlines()[-1])["seconds"])
    extra = [launch - bare for launch, bare in zip(launches, imports, strict=True)]
    print(
        f"\nLaunch to the start of step 1: {median(launches):.2f} s, which is `import torch` "
        f"{median(extra):+.2f} s ({min(extra):+.2f} to {max(extra):+.2f})"
    )


def _seconds_until(line_start: str, *arguments: str) -> float:
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, text=True) as child:
        assert child.stdout
        times = [time.perf_counter() for line in child.stdout if line.startswith(line_start)]
    return times[0] - start
