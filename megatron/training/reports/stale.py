"""Keeps a restarted run's records apart from those of the iterations that it repeats.

A run that goes back to a checkpoint does the later iterations again. Their old rows leave the
metrics file. TensorBoard's old events stay, and the new ones go to a folder of their own, which
TensorBoard shows as another run. Its `purge_step` would not do: that is one number for all tags,
and many of Megatron's tags count samples or tokens instead of iterations.
"""

import contextlib
import json
import shutil
from collections.abc import Iterator
from pathlib import Path

from megatron.config.notices import log
from megatron.data.files import with_ending
from megatron.training.reports.records import Iteration, Report

_LAST_ITERATION = "last-iteration.txt"


def supersede_rows(path: Path, iteration: int, repeats_validation: bool = False) -> None:
    """Move the rows that a run from `iteration` repeats, and a torn one, to FILE.superseded."""
    if not path.is_file():
        return
    keep = 0
    with path.open("rb") as file:
        for line in file:
            if line.endswith(b"\n") and _place_of(line) <= (iteration, not repeats_validation):
                keep = file.tell()
    if keep == path.stat().st_size:
        return
    target = with_ending(path, ".superseded")
    with path.open("r+b") as file, target.open("ab") as tail:
        file.seek(keep)
        shutil.copyfileobj(file, tail)
        tail.flush()
        file.truncate(keep)
    log.info(f"Moved the records of later iterations from {path} to {target}.")


def has_rows_after(path: Path, iteration: int) -> bool:
    """Whether a metrics file goes past `iteration`. After 0 any line counts."""
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return any(not iteration or _place_of(line)[0] > iteration for line in file)
    return False


def _place_of(line: bytes) -> tuple[float, bool]:
    """A row's iteration, and whether it is of the validation after that."""
    try:
        row = json.loads(line)
        return float(row["iteration"]), bool(row.get("is_held_out"))
    except (ValueError, KeyError, TypeError):
        return 0, False  # The row is not ours.


def folder_for_restart(root: Path, iteration: int) -> Path:
    """The newest TensorBoard run under `root` if it ended by `iteration`, or else a new one."""
    names = (path.name.removeprefix("restart-") for path in root.glob("restart-*"))
    restarts = max(map(int, filter(str.isdecimal, names)), default=0)
    folder = root / f"restart-{restarts}" if restarts else root
    if has_events_after(folder, iteration):
        folder = root / f"restart-{restarts + 1}"
        log.info(f"This start may repeat iterations, so its TensorBoard events go to {folder}.")
    return folder


def has_events_after(folder: Path, iteration: int) -> bool:
    """Whether a TensorBoard run may have gone past `iteration`."""
    with contextlib.suppress(OSError, ValueError):  # A start that was killed has left no number.
        if int((folder / _LAST_ITERATION).read_text()) <= iteration:
            return False
    return any(folder.glob("events.out.tfevents.*"))


@contextlib.contextmanager
def noting_last_iteration(folder: Path, start: int) -> Iterator[Report]:
    """A report that leaves its last iteration in `folder`, for `folder_for_restart`."""
    path, report = folder / _LAST_ITERATION, _LastIteration(start)
    with contextlib.suppress(OSError):
        path.unlink()
    try:
        yield report
    finally:
        with contextlib.suppress(OSError):
            path.write_text(f"{report.number}\n")


class _LastIteration(Report):
    def __init__(self, number: int) -> None:
        self.number = number

    def iteration(self, record: Iteration) -> None:
        self.number = record.number
