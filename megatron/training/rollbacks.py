"""A run's rollbacks, as its checkpoints and its --save folder keep them.

A checkpoint holds those that came before it. A rollback also goes to a file beside the checkpoints
at once, so that it outlasts a job that is killed before its next save.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from megatron.config.errors import UserError
from megatron.data.files import JSON, read_json_object
from megatron.data.outputs import publish_file

_FILE = "rollbacks.json"


class Rollback(NamedTuple):
    """A return to a checkpoint, and the samples that the run leaves out from then on."""

    cause: str
    #: The iteration that it went back to.
    checkpoint: int
    #: Positions in the stream. Iterations would not do, since each skip gives them other batches.
    start: int
    stop: int

    def __str__(self) -> str:
        return (
            f"{self.cause}, so the run went back to iteration {self.checkpoint}, and skips samples "
            f"{self.start} to {self.stop - 1}"
        )


def rollbacks_from_json(stored: JSON) -> tuple[Rollback, ...]:
    return tuple(
        Rollback(str(each["cause"]), *(int(each[name]) for name in Rollback._fields[1:]))
        for each in stored
    )


def rollbacks_to_json(rollbacks: Sequence[Rollback]) -> JSON:
    return [each._asdict() for each in rollbacks]


def all_rollbacks(checkpoint: Path, own: tuple[Rollback, ...]) -> tuple[Rollback, ...]:
    """A checkpoint's `own` rollbacks, and those that its run has made since."""
    folder = checkpoint.absolute().parent
    if not _has_record(folder):
        return own
    try:
        recorded = rollbacks_from_json(read_json_object(folder / _FILE)["rollbacks"])
    except (UserError, KeyError, TypeError, ValueError, OverflowError):
        raise UserError(
            f"{folder / _FILE} is damaged. Restore it, or delete it to forget the rollbacks since "
            f"{checkpoint.name} was saved."
        ) from None
    return recorded if recorded[: len(own)] == own else own


def record_rollbacks(folder: Path, rollbacks: Sequence[Rollback]) -> None:
    """Makes the folder's record hold these, and none of an earlier run in the same folder."""
    if rollbacks:
        with publish_file(folder / _FILE, overwrite=True) as draft:
            draft.write_text(json.dumps({"rollbacks": rollbacks_to_json(rollbacks)}, indent=2))
    elif _has_record(folder):
        (folder / _FILE).unlink()


def _has_record(folder: Path) -> bool:
    """It lists the folder, since NFS would remember a failed lookup after the file has come."""
    try:
        return any(entry.name == _FILE for entry in folder.iterdir())
    except PermissionError:  # Another user may share one checkpoint, and not its folder.
        return False
