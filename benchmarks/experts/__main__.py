"""Times whole training steps of a mixture of experts, interleaved on the same cores."""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks.experts.contenders import contend
from benchmarks.experts.scenarios import SCENARIOS
from benchmarks.training.__main__ import report, with_data
from benchmarks.training.race import race


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.experts", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(SCENARIOS)}")
    parser.add_argument("--rounds", type=int, default=5, help="turns for each contender")
    parser.add_argument("--peer", default="", help="time only the peers whose names start so")
    options = parser.parse_args()
    if unknown := set(options.names) - set(SCENARIOS):
        parser.error(f"there is no scenario {unknown.pop()}. Choose from {', '.join(SCENARIOS)}.")
    with tempfile.TemporaryDirectory() as folder:
        for name in options.names or SCENARIOS:
            scenario = with_data(SCENARIOS[name], Path(folder))
            peers = tuple(peer for peer in scenario.peers if peer.startswith(options.peer))
            report(scenario, race(replace(scenario, peers=peers), options.rounds, contend))


if __name__ == "__main__":
    main()
