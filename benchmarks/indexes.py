"""Times building and reopening the sample indexes, beside the NumPy shuffles that define them."""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np

from megatron.config.data import DataConfig
from megatron.data.corpus import Targets, open_corpus
from megatron.data.indexed import IndexedWriter
from megatron.data.order import count_samples
from megatron.data.tokenizer import NullTokenizer

SEQ_LENGTH, SEED = 2048, 1234
MEDIAN_DOCUMENT = 400  # tokens; with the log-normal tail, the mean is about 660


def write_corpus(prefix: Path, documents: int) -> int:
    """A real index over a sparse token file, since no index depends on the tokens."""
    lengths = np.random.default_rng(0).lognormal(np.log(MEDIAN_DOCUMENT), 1, documents)
    lengths = lengths.astype(np.int32) + 1
    with IndexedWriter(prefix, np.uint16) as writer:
        writer.add(np.empty(0, np.uint16), lengths)
        writer.commit()
    tokens = int(lengths.sum(dtype=np.int64))
    with prefix.with_suffix(".bin").open("r+b") as file:
        file.truncate(2 * tokens)
    return tokens


def shuffle(orders: list[np.ndarray]) -> None:
    random = np.random.RandomState(SEED)
    for order in orders:
        random.shuffle(order)


def read_first_batch(prefix: Path, cache: str, samples: int) -> None:
    config = DataConfig(data_path=(str(prefix),), split="1", data_cache_path=Path(cache))
    targets = Targets(samples, 0, 0)
    corpus = open_corpus(
        config, NullTokenizer(50257), seq_length=SEQ_LENGTH, seed=SEED, targets=targets
    )
    assert corpus.train
    corpus.train.read(np.arange(8))


def measure(job: Callable[[], None]) -> tuple[float, float]:
    wall, cpu = time.perf_counter(), time.process_time()
    job()
    return time.perf_counter() - wall, time.process_time() - cpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--documents", type=int, default=40_000_000)
    parser.add_argument("--rounds", type=int, default=5)
    flags = parser.parse_args()

    times: dict[str, list[tuple[float, float]]] = {}
    with tempfile.TemporaryDirectory() as folder:
        prefix = Path(folder, "corpus")
        samples = count_samples(write_corpus(prefix, flags.documents), SEQ_LENGTH)
        # Megatron's own types, filled outside the clock.
        orders = [np.arange(flags.documents, dtype=np.int32), np.arange(samples, dtype=np.uint32)]
        for _ in range(flags.rounds):
            with tempfile.TemporaryDirectory(dir=folder) as cache:
                start = partial(read_first_batch, prefix, cache, samples)
                jobs = {"NumPy shuffles": partial(shuffle, orders), "build": start, "reopen": start}
                for name, job in jobs.items():
                    times.setdefault(name, []).append(measure(job))

    print(f"{flags.documents:,} documents, {samples:,} samples, median of {flags.rounds} rounds")
    print(f"{'':<16}{'seconds':>9}{'CPU s':>9}{'x shuffles':>12}")
    for name, rounds in times.items():
        wall, cpu = map(median, zip(*rounds, strict=True))
        pairs = zip(rounds, times["NumPy shuffles"], strict=True)
        ratio = median(ours[0] / shuffles[0] for ours, shuffles in pairs)
        print(f"{name:<16}{wall:>9.3f}{cpu:>9.3f}{ratio:>12.2f}")


if __name__ == "__main__":
    main()
