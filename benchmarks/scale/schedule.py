"""The CPU seconds in which one rank of a long pipeline works out its program for a step."""

import time

from megatron.pipeline.lowering import lower_rank
from megatron.pipeline.schedules import Schedule

CHUNKS = {"1f1b": 1, "zb-h1": 1, "zb-v": 2, "interleaved": 4}
#: Pipeline ranks and micro-batches.
SIZES = (8, 64), (8, 640), (64, 1024)


def main() -> None:
    print(f"{'ranks x micro-batches':<24}", *(f"{name:>12}" for name in CHUNKS))
    for ranks, micro_batches in SIZES:
        seconds = []
        for name, chunks in CHUNKS.items():
            started = time.process_time()
            lower_rank(Schedule(name, ranks, chunks), ranks // 2, micro_batches)
            seconds.append(time.process_time() - started)
        print(f"{f'{ranks} x {micro_batches:,}':<24}", *(f"{each:>12.3f}" for each in seconds))


if __name__ == "__main__":
    main()
