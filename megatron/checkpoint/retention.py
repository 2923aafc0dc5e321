"""Which checkpoints leave a folder: the old ones for good, and the unwanted ones to one side."""

import itertools
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from megatron.checkpoint.folder import own_checkpoints
from megatron.data.tokenizer import FILE_NAMES

SET_ASIDE = "set-aside"
_WRITTEN_BY_US = re.compile(r"manifest\.json|slices\.bin|rank_\d+\.safetensors|tokenizer")


def remove_old(folder: Path, keep_last: int, keep_every: int | None, reach: int = 0) -> None:
    """Apply --keep-last, after a commit. A checkpoint that a user added to or linked in stays.

    So do those that a run needs to go back by `reach` iterations from the latest.
    """
    held = own_checkpoints(folder)
    latest = max(held, default=0)
    within_reach = sum(iteration > latest - reach for iteration in held)
    for iteration, path in list(held.items())[: -max(keep_last, within_reach + 1)]:
        is_milestone = keep_every and iteration % keep_every == 0
        if not is_milestone and _is_all_ours(path):
            # Renamed first, so that a kill leaves no half of a checkpoint under a good name.
            shutil.rmtree(path.rename(f"{path}.partial"), ignore_errors=True)


def set_aside(checkpoints: Iterable[Path]) -> None:
    for path in checkpoints:
        shelf = path.parent / SET_ASIDE
        shelf.mkdir(exist_ok=True)
        names = (path.name + (f".{n}" if n > 1 else "") for n in itertools.count(1))
        path.rename(next(shelf / name for name in names if not (shelf / name).exists()))


def _is_all_ours(path: Path) -> bool:
    return (
        not path.is_symlink()
        and all(_WRITTEN_BY_US.fullmatch(entry.name) for entry in path.iterdir())
        and all(entry.name in FILE_NAMES for entry in path.glob("tokenizer/*"))
    )
