"""A run that goes back to a checkpoint does its later iterations again. Their old records move."""

import json
import os
import shutil
import struct
from collections.abc import Iterator
from pathlib import Path

from megatron.config.notices import log
from megatron.data.files import with_ending

#: Tells our event files from those of other programs in the same folder.
EVENTS_SUFFIX = ".megatron3d"
_SUPERSEDED = "superseded"
#: A record is its length and a checksum, an event, and another checksum.
_RECORD_HEAD, _RECORD_TAIL = struct.Struct("<QI"), 4


def supersede_rows(path: Path, iteration: int) -> None:
    """The last rows of a metrics file, as far as they are past `iteration` or unfinished."""
    if not path.is_file():
        return
    keep = 0
    with path.open("rb") as file:
        for line in file:
            if line.endswith(b"\n") and _iteration_of(line) <= iteration:
                keep = file.tell()
    _move_tail(path, keep, with_ending(path, f".{_SUPERSEDED}"))


def supersede_events(folder: Path, iteration: int) -> None:
    """TensorBoard shows them as a run of their own.

    Its `purge_step` would not do: many of Megatron's tags count samples or tokens, not iterations.
    """
    for path in sorted(folder.glob(f"events.out.tfevents.*{EVENTS_SUFFIX}"), reverse=True):
        is_wholly_stale = True
        for offset, step in _steps(path):
            if step > iteration:
                _move_tail(path, offset, folder / _SUPERSEDED / path.name)
                break
            is_wholly_stale = False
        if not is_wholly_stale:  # its own start has dealt with the files before it
            return


def _iteration_of(line: bytes) -> float:
    try:
        return float(json.loads(line)["iteration"])
    except (ValueError, KeyError, TypeError):
        return 0  # not a row of ours


def _steps(path: Path) -> Iterator[tuple[int, int]]:
    """Where each event that counts iterations starts, and its iteration."""
    from tensorboard.compat.proto.event_pb2 import Event  # Slow to import.
    from tensorboard.summary.writer.record_writer import masked_crc32c

    with path.open("rb") as file:
        while len(head := file.read(_RECORD_HEAD.size)) == _RECORD_HEAD.size:
            start, (length, checksum) = file.tell() - len(head), _RECORD_HEAD.unpack(head)
            if checksum != masked_crc32c(head[:8]):
                return  # A crash can leave a file with a tail of junk.
            if start + length > os.fstat(file.fileno()).st_size - len(head) - _RECORD_TAIL:
                return  # a kill cut it short
            event = Event.FromString(file.read(length + _RECORD_TAIL)[:length])
            tags = (value.tag for value in event.summary.value)
            if any(" vs " not in tag and "y=steps" not in tag for tag in tags):
                yield start, event.step


def _move_tail(path: Path, keep: int, target: Path) -> None:
    if keep == path.stat().st_size:
        return
    target.parent.mkdir(exist_ok=True)
    with path.open("r+b") as file, target.open("ab") as tail:
        file.seek(keep)
        shutil.copyfileobj(file, tail)
        tail.flush()
        file.truncate(keep)
    log.info(f"Moved the records of later iterations from {path} to {target}.")
