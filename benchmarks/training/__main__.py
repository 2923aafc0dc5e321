"""Times whole training steps, ours and each peer's, interleaved on the same cores."""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import median

import numpy as np
import torch

from benchmarks.training.contenders import GEMM, GEMM_SIZE, GEMMS_A_STEP, OURS, Turn
from benchmarks.training.launch_time import report_launch_time
from benchmarks.training.race import race
from benchmarks.training.scenarios import CPU, GPU, Scenario
from benchmarks.turns import ratio_with_range
from megatron.data.indexed import write_dataset


def with_data(scenario: Scenario, folder: Path) -> Scenario:
    """Ids as unevenly frequent as words, which matters to the embedding's gradient."""
    prefix = folder / f"tokens{scenario.vocabulary}"
    uniform = np.random.default_rng(0).random((4000, 1000))
    write_dataset(prefix, (scenario.vocabulary**uniform).astype(int) - 1)
    return replace(scenario, data=prefix)


def report(scenario: Scenario, turns: dict[str, list[Turn]]) -> dict[str, float]:
    """Prints a table, and returns each contender's tokens a second."""
    seconds = {name: [turn.seconds_a_step for turn in each] for name, each in turns.items()}
    gemm_flops = 2 * GEMM_SIZE[scenario.device] ** 3 * GEMMS_A_STEP[scenario.device]
    gemm_rate = gemm_flops / median(seconds.pop(GEMM))
    rates = {name: scenario.tokens_a_step / median(each) for name, each in seconds.items()}
    print(f"\n{scenario.title}, {scenario.precision} (GEMM rate {gemm_rate / 1e9:,.0f} GFLOP/s)")
    print(f"{'':36}{'tokens/s':>10}{'of GEMM':>9}{'peak GiB':>10}{'loss':>7}  ours / this (range)")
    for name, rate in rates.items():
        last, share = turns[name][-1], rate * scenario.flops_a_token / gemm_rate
        ratio = ratio_with_range(seconds[name], seconds[OURS]) * (name != OURS)
        peak = last.peak_bytes / 2**30
        print(
            f"{name:36}{rate:10,.0f}{share:9.0%}{peak:10.2f}{last.loss:7.2f}  {ratio}", flush=True
        )
    return rates


def draw(rates: dict[str, dict[str, float]], path: Path) -> None:
    from matplotlib.figure import Figure

    heights = [len(each) + 1 for each in rates.values()]
    figure = Figure((7, 0.27 * sum(heights) + 0.5), layout="constrained")
    panels = figure.subplots(len(rates), height_ratios=heights, squeeze=False)[:, 0]
    for axes, (title, each) in zip(panels, rates.items(), strict=True):
        colours = ["#2f74c9" if name == OURS else "#b8bec6" for name in each]
        axes.bar_label(axes.barh(list(each), each.values(), color=colours), fmt=" {:,.0f}", size=8)
        axes.set_title(f"{title}: tokens/s", loc="left", size=9)
        axes.set(xticks=[], xlim=(0, 1.12 * max(each.values())), frame_on=False)
        axes.tick_params(labelsize=8, length=0)
        axes.invert_yaxis()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.training", description=__doc__)
    parser.add_argument(
        "names", nargs="*", help=f"of {', '.join(CPU)}, launch; or {', '.join(GPU)}"
    )
    parser.add_argument("--gpu", action="store_true", help="the scenarios for one card")
    parser.add_argument("--rounds", type=int, default=7, help="turns for each contender")
    parser.add_argument("--no-peers", action="store_true", help="time only megatron3d")
    parser.add_argument("--peer", default="", help="time only the peers whose names start so")
    parser.add_argument("--chart", type=Path, help="write a bar chart to this image")
    options = parser.parse_args()
    if options.gpu and not torch.cuda.is_available():
        parser.error("torch finds no GPU. Leave out --gpu to time the CPU.")
    scenarios = GPU if options.gpu else CPU
    known = [*scenarios, *([] if options.gpu else ["launch"])]
    if unknown := set(options.names) - set(known):
        parser.error(f"there is no scenario {unknown.pop()}. Choose from {', '.join(known)}.")
    rates = {}
    with tempfile.TemporaryDirectory() as folder:
        for name in options.names or known:
            scenario = with_data(scenarios.get(name, CPU["small"]), Path(folder))
            if name == "launch":
                report_launch_time(scenario, options.rounds)
                continue
            if "--fp8-format" in scenario.flags and torch.cuda.get_device_capability() < (8, 9):
                print(f"\n{scenario.title} is left out, since this card has no FP8.")
                continue
            peers = tuple(peer for peer in scenario.peers if peer.startswith(options.peer))
            scenario = replace(scenario, peers=() if options.no_peers else peers)
            turns = race(scenario, options.rounds if scenario.for_speed else 1)
            rates[scenario.title] = report(scenario, turns)
            if not scenario.for_speed:
                del rates[scenario.title]
    if options.chart:
        draw(rates, options.chart)


if __name__ == "__main__":
    main()
