"""Reads metrics files, which a run may be writing or may have left cut."""

import json
import math
import os
import re
from array import array
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from megatron.config.errors import UserError
from megatron.config.plural import counted

_LONGEST_LINE = 1 << 20
_FIRST_ROW = re.compile(rb'\W*"iteration": *\d+, *"consumed_samples".*\n')
_EVALUATED = "valid/", "test/"


class Column(NamedTuple):
    """A key's values, and the rows that they stand in. NaN stands for null."""

    rows: NDArray[np.int64]
    values: NDArray[np.float64]


@dataclass
class Table:
    """Some columns of a metrics file."""

    columns: dict[str, Column] = field(default_factory=dict)
    #: All the keys in the file, whether read or not.
    keys: set[str] = field(default_factory=set)
    notices: list[str] = field(default_factory=list)


def find_files(paths: Sequence[Path]) -> dict[str, Path]:
    """The metrics files that these are or hold, each under the shortest name that sets it apart."""
    files = [file for path in paths for file in (_files_in(path) if path.is_dir() else [path])]
    whole = {Path(os.path.normpath(file.absolute())): file for file in files}
    if len(whole) == 1:
        return {str(files[0]): files[0]}
    root = os.path.commonpath([path.parent for path in whole])
    share_name = len({path.name for path in whole}) == 1
    return {
        str((path.parent if share_name else path).relative_to(root)): file
        for path, file in whole.items()
    }


def _files_in(folder: Path) -> list[Path]:
    def is_metrics(path: Path) -> bool:
        with path.open("rb") as file:
            return bool(_FIRST_ROW.match(file.readline(_LONGEST_LINE)))

    files = (path for path in folder.iterdir() if path.is_file() and path.suffix != ".superseded")
    if found := sorted(path for path in files if os.access(path, os.R_OK) and is_metrics(path)):
        return found
    raise UserError(
        f"{folder} holds no metrics file. Name the file that the run's --metrics-file names."
    )


def evaluated_on(key: str, metric: str) -> str | None:
    """The data on which `key` is an evaluation of `metric`: valid for valid/loss and loss."""
    is_one = key.startswith(_EVALUATED) and key.endswith(f"/{metric}")
    return key.removesuffix(f"/{metric}") if is_one else None


def read_table(path: Path, wanted: Collection[str]) -> Table:
    """The wanted keys and their evaluations. Of a repeated iteration, the last attempt counts."""
    table, keys = Table(), {"iteration"}
    rows: dict[str, array[int]] = defaultdict(lambda: array("q"))
    values: dict[str, array[float]] = defaultdict(lambda: array("d"))
    for number, row in enumerate(_rows(path, table.notices)):
        if not table.keys.issuperset(row):
            new = row.keys() - table.keys
            keys |= {k for k in new if k in wanted or any(evaluated_on(k, w) for w in wanted)}
            table.keys |= new
        for key in row.keys() & keys:
            rows[key].append(number)
            values[key].append(value if type(value := row[key]) is float else math.nan)
    if not values:
        raise UserError(
            f"{path} holds no row of metrics. Name the file that a run's --metrics-file names, "
            "once it has trained an iteration."
        )
    stands = _last_attempts(np.asarray(values["iteration"]))
    if repeated := int((~stands).sum()):
        table.notices.append(f"Left out {counted(repeated, 'row')} that a later start repeated.")
    renumbered = np.cumsum(stands) - 1
    for key in values:
        kept = stands[places := np.asarray(rows[key])]
        table.columns[key] = Column(renumbered[places[kept]], np.asarray(values[key])[kept])
    return table


def _rows(path: Path, notices: list[str]) -> Iterator[dict[str, object]]:
    """The file's rows, with every number as a float."""
    decode, unread = json.JSONDecoder(parse_int=float).decode, 0
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for line in iter(partial(file.readline, _LONGEST_LINE), ""):
            if len(line) == _LONGEST_LINE:
                raise UserError(f"{path} has a line of over 1 MB, so it is no metrics file.")
            try:
                row = decode(line)
                is_ours = math.isfinite(row["iteration"])
            except (ValueError, KeyError, TypeError, RecursionError):
                is_ours = False
            if is_ours:
                yield row
            elif line.endswith("\n") and line.strip():  # The last may still be being written.
                unread += 1
    if unread:
        notices.append(f"Left out {counted(unread, 'line')} without a whole row.")


def _last_attempts(iterations: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Whether each row stands, which it does unless a later start went back to it or before it."""
    lowest_later = np.minimum.accumulate(np.append(iterations[1:], np.inf)[::-1])[::-1]
    return iterations < lowest_later
