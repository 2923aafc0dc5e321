"""Token files as training opens them: scanned once for all ranks and runs, and mapped on demand."""

import struct
import time
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from megatron.config.errors import UserError
from megatron.data.cache import IndexCache, share
from megatron.data.fingerprint import data_fingerprint
from megatron.data.indexed import IndexedDataset

_ALWAYS_SCANNED = 1 << 14  # sequences; so few cost less to scan than to look up
_SETTLED_NS = 2 * 10**9  # A younger file could change again and keep its timestamps.
_FINDINGS = struct.Struct("<16sqq")  # of a scan: the fingerprint, and the least and greatest id


class Dataset:
    """What a run keeps of a checked .bin and .idx pair, which need not stay mapped."""

    def __init__(self, prefix: Path, cache: IndexCache, wait: bool = True) -> None:
        """Without `wait`, raises BlockingIOError if another process is scanning the files."""
        files = IndexedDataset(prefix, scan=False)
        self.prefix, self._paths, self._mappings = files.prefix, files.paths, cache.mappings
        self._stamps = _stamps(self._paths)
        fingerprint, least, greatest = _FINDINGS.unpack(self._findings(files, cache, wait))
        self.fingerprint: str = fingerprint.hex()
        self.metadata = files.metadata
        #: The least and the greatest id that a spot check finds.
        self.id_bounds = least, greatest
        self._sequences, self._token_bytes = len(files), files.tokens.itemsize
        self._offsets_at = files.offsets_at
        self._first_tokens = {0: 0, len(files): len(files.tokens)}
        self._mappings.get((self.prefix, self.fingerprint), lambda: files)

    def __len__(self) -> int:
        return self._sequences

    def mapped(self) -> IndexedDataset:
        return self._mappings.get((self.prefix, self.fingerprint), self._map_again)

    def count_tokens(self, sequences: range) -> int:
        if not sequences:
            return 0
        return self._first_token(sequences.stop) - self._first_token(sequences.start)

    def _first_token(self, sequence: int) -> int:
        # Touching the mapping would make the kernel read far around the place.
        if sequence not in self._first_tokens:
            with self._paths[0].open("rb", buffering=0) as index:
                index.seek(self._offsets_at + 8 * sequence)
                offset = int.from_bytes(index.read(8), "little")
            self._first_tokens[sequence] = offset // self._token_bytes
        return self._first_tokens[sequence]

    def _findings(self, files: IndexedDataset, cache: IndexCache, wait: bool) -> bytes:
        """Scan the files, unless the cache has the result of doing so since they last changed."""

        def scan() -> NDArray[np.uint8]:
            files.scan()
            probe = files.probe
            bounds = probe.min(initial=0), probe.max(initial=0)
            return np.frombuffer(
                _FINDINGS.pack(bytes.fromhex(files.fingerprint), *bounds), np.uint8
            )

        age = time.time_ns() - max(changed for *_, changed in self._stamps)
        if len(files) <= _ALWAYS_SCANNED or age < _SETTLED_NS:
            return scan().tobytes()
        key = str(self.prefix.resolve()), self._stamps, data_fingerprint(self.prefix)
        receipts = IndexCache(cache.folder)  # They are not counted as indexes.
        return receipts.fetch("scan", key, _FINDINGS.size, scan, wait=wait).tobytes()

    def _map_again(self) -> IndexedDataset:
        files = IndexedDataset(self.prefix, scan=False)
        if (stamps := _stamps(self._paths)) != self._stamps:
            files.scan()
            if files.fingerprint != self.fingerprint:
                raise UserError(f"{self.prefix} has changed since the run began. Restore it.")
            self._stamps = stamps
        return files


def open_datasets(prefixes: Iterable[Path], cache: IndexCache) -> dict[Path, Dataset]:
    """Open each prefix once. Processes that share the cache share the scanning."""
    distinct = list(dict.fromkeys(prefixes))
    datasets = share([partial(Dataset, prefix, cache) for prefix in distinct])
    return dict(zip(distinct, datasets, strict=True))


def _stamps(paths: Iterable[Path]) -> list[tuple[int, int, int]]:
    """Each file's size and times. No program can set the last, the time of its latest change."""
    return [(each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in map(Path.stat, paths)]
