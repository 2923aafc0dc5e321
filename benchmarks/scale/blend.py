"""The CPU seconds in which one rank finds the sources of its samples, in a run of 15T tokens."""

import time
from collections.abc import Callable

import numpy as np

from megatron.data.blend import Blend

SAMPLES = 15 * 10**12 // 4096
BATCH, STEPS = 16_384, 20
#: Sources, and the standard deviation of their weights' logarithms.
BLENDS = (20, 1), (200, 1), (2000, 0), (2000, 1), (2000, 2), (50_000, 1)


def seconds(job: Callable[[], object]) -> float:
    started = time.process_time()
    job()
    return time.process_time() - started


def read(blend: Blend, first: int, steps: int = 1) -> None:
    """The last of 4,096 ranks has every item of a batch dealt."""
    for start in range(first, first + steps * BATCH, BATCH):
        blend.locate(start + np.arange(4095, BATCH, 4096))


def measure(shares: list[float]) -> list[float]:
    late, saved = SAMPLES * 9 // 10, []

    def fresh() -> None:
        blend = Blend(shares)
        blend.at_most(SAMPLES), blend.estimate(SAMPLES)
        read(blend, 0)

    first = seconds(fresh)
    jump = seconds(lambda: saved.extend(Blend(shares).taken(late)))
    resumed = seconds(lambda: read(Blend(shares, saved), late))
    return [first, resumed, jump, seconds(lambda: read(Blend(shares, saved), late, STEPS)) / STEPS]


def main() -> None:
    print(f"{SAMPLES:,} samples in batches of {BATCH:,}; a jump has no saved counts")
    names = "sources", "least share", "fresh", "resumed", "jump", "a step"
    print(*(f"{name:>12}" for name in names))
    for sources, spread in BLENDS:
        weights = np.random.default_rng(0).lognormal(0, spread, sources)
        shares = (weights / weights.sum()).tolist()
        times = (f"{each:>12.4f}" for each in measure(shares))
        print(f"{sources:>12,} {min(shares):>12.1e}", *times)


if __name__ == "__main__":
    main()
