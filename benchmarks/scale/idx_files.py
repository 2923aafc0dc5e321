"""The bytes of a source's .idx that a start reads from the disk. Linux only."""

import gc
import os
import tempfile
import time
from pathlib import Path

from benchmarks.indexes import SEED, SEQ_LENGTH, write_corpus
from megatron.config.data import DataConfig
from megatron.data.corpus import Corpus, Targets, check_files, open_corpus
from megatron.data.fingerprint import data_fingerprint
from megatron.data.tokenizer import NullTokenizer

#: The last is one of 2,000 sources that hold 15T tokens.
DOCUMENTS = 114_000, 1_140_000, 11_400_000


def start(config: DataConfig, targets: Targets) -> Corpus:
    """What a rank does with its data before the first batch."""
    tokenizer = NullTokenizer(50257)
    check_files(config, tokenizer, targets)
    return open_corpus(config, tokenizer, seq_length=SEQ_LENGTH, seed=SEED, targets=targets)


def bytes_from_disk() -> int:
    """The token file is sparse and the cache is in memory, so these are all of the .idx."""
    counters = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return int(counters["read_bytes"])


def evict(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    names = "documents", ".idx MB", "cold MB", "cold CPU s", "warm MB", "warm CPU s"
    print(*(f"{name:>12}" for name in names))
    for documents in DOCUMENTS:
        with tempfile.TemporaryDirectory() as folder:
            prefix, index = Path(folder, "web"), Path(folder, "web.idx")
            write_corpus(prefix, documents)
            time.sleep(2)  # The scan of a newer file is not kept.
            config = DataConfig(data_path=(str(prefix),), data_cache_path=Path(folder, "cache"))
            figures = [index.stat().st_size / 1e6]
            for _ in "cold", "warm":
                gc.collect()  # Pages that are still mapped cannot be evicted.
                evict(index)
                read, started = bytes_from_disk(), time.process_time()
                data_fingerprint(prefix)
                start(config, Targets(1000, 100, 10))
                figures += (bytes_from_disk() - read) / 1e6, time.process_time() - started
            print(f"{documents:>12,}", *(f"{each:>12.3f}" for each in figures))


if __name__ == "__main__":
    main()
