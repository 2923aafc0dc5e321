"""The CPU seconds and mappings with which one rank opens a blend of many sources. Linux only."""

import argparse
import gc
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.scale.idx_files import start
from megatron.config.data import DataConfig
from megatron.data.corpus import Targets
from megatron.data.indexed import write_dataset

BATCH = 1024


def write_blend(folder: Path, sources: int) -> Path:
    """Small datasets that differ in their tokens, and a file that names them all."""
    write_dataset(folder / "model", [range(700)] * 8)
    index, tokens = (folder / "model.idx").read_bytes(), (folder / "model.bin").read_bytes()
    for number in range(sources):
        (folder / f"{number}.idx").write_bytes(index)
        (folder / f"{number}.bin").write_bytes(np.uint16(number).tobytes() + tokens[2:])
    entries = (f"{1 + number % 7} 0:1 {folder}/{number}" for number in range(sources))
    (folder / "blend.txt").write_text(f'"all: {", ".join(entries)}"')
    return folder / "blend.txt"


def measure(folder: Path, sources: int) -> str:
    blend = write_blend(folder, sources)
    config = DataConfig(train_weighted_split_paths_path=blend, data_cache_path=folder / "cache")
    seconds = []
    for _ in "cold", "warm":
        gc.collect()
        started = time.process_time()
        stream = start(config, Targets(max(sources, BATCH), 0, 0)).train
        assert stream
        stream.read(np.arange(BATCH))
        seconds.append(time.process_time() - started)
        mappings = Path("/proc/self/maps").read_text().count(str(folder))
        files = len(list(Path("/proc/self/fd").iterdir()))
        del stream
    cold, warm = seconds
    return f"{sources:>12,} {cold:>12.2f} {warm:>12.2f} {mappings:>12,} {files:>12}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sources", type=int, nargs="+", default=[200, 2000, 50_000])
    flags = parser.parse_args()
    print(*(f"{name:>12}" for name in ("sources", "cold", "warm", "mappings", "open files")))
    for sources in flags.sources:
        with tempfile.TemporaryDirectory() as folder:
            print(measure(Path(folder), sources), flush=True)


if __name__ == "__main__":
    main()
