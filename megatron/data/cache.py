"""Keeps index arrays on disk, so that they are built once and ranks share their memory."""

import os
import uuid
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from megatron.config.errors import describe
from megatron.data.files import JSON, digest, flush_to_disk, lock, map_bytes, with_ending

_FORMAT_VERSION = 1
Build = Callable[[], NDArray[np.integer]]


class IndexCache:
    """A folder of raw arrays, each named by a hash of all that it depends on.

    Files appear by rename, so they are whole. The lock only saves others the work of building.
    """

    def __init__(self, folder: Path | None) -> None:
        home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        self.folder = folder or Path(home, "megatron", "indexes")
        self.built = self.reused = 0
        self.failure: OSError | None = None

    def fetch(self, kind: str, key: JSON, size: int, build: Build) -> NDArray[np.uint8]:
        """The `size` bytes of the array that `build` returns, from the cache if it is there."""
        path = self.folder / f"{kind}-{digest([_FORMAT_VERSION, key])}.index"
        if (found := self._find(path, size)) is not None:
            return found
        lock_path = with_ending(path, ".lock")
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            lock_file = lock_path.open("ab")
        except OSError as error:
            self.failure = error
            return self._build(build)
        with lock_file:
            if lock(lock_file, wait=True):
                for abandoned in self.folder.glob(f"{path.name}.*.partial"):
                    abandoned.unlink(missing_ok=True)
            if (found := self._find(path, size)) is None:
                found = self._store(path, self._build(build))
            lock_path.unlink(missing_ok=True)
        return found

    def describe(self) -> str:
        if self.failure:
            return (
                f"indexes: kept in memory and built at every start ({describe(self.failure)}). "
                "Set --data-cache-path to a folder with room"
            )
        return f"indexes: {self.built} built, {self.reused} reused, in {self.folder}"

    def _find(self, path: Path, size: int) -> NDArray[np.uint8] | None:
        try:
            content = map_bytes(path)
        except OSError:
            return None
        if len(content) != size:
            return None
        self.reused += 1
        return content

    def _build(self, build: Build) -> NDArray[np.uint8]:
        self.built += 1
        return build().reshape(-1).view(np.uint8)

    def _store(self, path: Path, content: NDArray[np.uint8]) -> NDArray[np.uint8]:
        partial = with_ending(path, f".{uuid.uuid4().hex}.partial")
        try:
            with partial.open("wb") as file:
                file.write(content.data)
                flush_to_disk(file)
            partial.replace(path)
            return map_bytes(path)
        except OSError as error:
            self.failure = error
            return content
        finally:
            partial.unlink(missing_ok=True)
