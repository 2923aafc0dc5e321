"""Keeps index arrays on disk, so that they are built once and ranks share their memory."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from megatron.config.errors import describe
from megatron.data.files import JSON, digest, flush_to_disk, lock, map_bytes, with_ending
from megatron.data.mappings import Mappings
from megatron.data.nodes import partial_path, remove_abandoned

_FORMAT_VERSION = 1
Build = Callable[[], NDArray[np.integer]]
Result = TypeVar("Result")


def share(tasks: Sequence[Callable[[bool], Result]]) -> list[Result]:
    """The results of tasks that other processes are running too.

    Each is told whether to wait for a lock. Those that another has in hand are put off to the end.
    """
    done = {}
    for number, task in enumerate(tasks):
        with suppress(BlockingIOError):
            done[number] = task(False)
    return [done[number] if number in done else task(True) for number, task in enumerate(tasks)]


class IndexCache:
    """A folder of raw arrays, each named by a hash of all that it depends on.

    Files appear by rename, so they are whole. The lock only saves others the work of building.
    """

    def __init__(self, folder: Path | None) -> None:
        home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        self.folder = folder or Path(home, "megatron", "indexes")
        self.built = self.reused = 0
        self.failure: OSError | None = None
        self.mappings = Mappings()
        self._planned: list[Callable[[bool], None]] = []
        self._unstored: dict[Path, NDArray[np.uint8]] = {}

    def plan(
        self, kind: str, key: JSON, size: int, build: Build
    ) -> Callable[[], NDArray[np.uint8]]:
        """A function that fetches an array when it is needed. `fill` does so ahead."""
        path = self._path(kind, key)

        def load(wait: bool = True) -> NDArray[np.uint8]:
            return self.mappings.get(path, lambda: self._fetch(path, size, build, wait))

        def prepare(wait: bool) -> None:
            load(wait)

        self._planned.append(prepare)
        return load

    def fill(self) -> None:
        """Find or build all that is planned, sharing the work with others on this folder."""
        planned, self._planned = self._planned, []
        share(planned)

    def fetch(
        self, kind: str, key: JSON, size: int, build: Build, wait: bool = True
    ) -> NDArray[np.uint8]:
        """The `size` bytes of the array that `build` returns, from the cache if it is there.

        Without `wait`, raises BlockingIOError if another process is building it.
        """
        return self._fetch(self._path(kind, key), size, build, wait)

    def describe(self) -> str:
        if self.failure:
            return (
                f"indexes: kept in memory and built at every start ({describe(self.failure)}). "
                "Set --data-cache-path to a folder with room"
            )
        return f"indexes: {self.built} built, {self.reused} reused, in {self.folder}"

    def _path(self, kind: str, key: JSON) -> Path:
        return self.folder / f"{kind}-{digest([_FORMAT_VERSION, key])}.index"

    def _fetch(self, path: Path, size: int, build: Build, wait: bool) -> NDArray[np.uint8]:
        if path in self._unstored:
            return self._unstored[path]
        if (found := self._find(path, size)) is not None:
            return found
        lock_path = with_ending(path, ".lock")
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            was_begun = lock_path.exists()
            lock_file = lock_path.open("ab")
        except OSError as error:
            return self._keep_unstored(path, self._build(build), error)
        with lock_file:
            is_locked = lock(lock_file, wait=wait)
            if (found := self._find(path, size)) is None:
                # Listing the folder for every index would take quadratic time.
                if is_locked and was_begun:
                    remove_abandoned(path)
                found = self._store(path, self._build(build))
            lock_path.unlink(missing_ok=True)
        return found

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
        partial = partial_path(path)
        try:
            with partial.open("wb") as file:
                file.write(content.data)
                flush_to_disk(file)
            partial.replace(path)
            return map_bytes(path)
        except OSError as error:
            return self._keep_unstored(path, content, error)
        finally:
            partial.unlink(missing_ok=True)

    def _keep_unstored(
        self, path: Path, content: NDArray[np.uint8], error: OSError
    ) -> NDArray[np.uint8]:
        self.failure, self._unstored[path] = error, content
        return content
