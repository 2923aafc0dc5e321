"""Finds the checkpoints of Megatron and DeepSpeed in a folder, by their files' names alone."""

import re
from pathlib import Path
from typing import NamedTuple

from megatron.config.errors import UserError

#: Files that name the latest whole checkpoint: Megatron's, and DeepSpeed's two.
TRACKERS = "latest_checkpointed_iteration.txt", "latest", "latest_universal"
#: The folders of their checkpoints.
FOLDER_NAME = re.compile(r"release|(?:iter_|global_step)(\d{1,15}).*")
_SIGNS = {
    "torch_dist": (".metadata", "*.distcp", "common.pt"),
    "universal": ("zero/*/fp32.pt",),
    "deepspeed": ("*_model_states.pt", "*-model_states.pt", "*_optim_states.pt"),
    "legacy": ("mp_rank_*/",),
}


class Foreign(NamedTuple):
    """Where another framework's checkpoint is, or should be."""

    iteration: int
    path: Path


def format_of(path: Path) -> str | None:
    """The format of the one checkpoint in this folder, if it is one of theirs."""
    found = (kind for kind, signs in _SIGNS.items() if any(any(path.glob(s)) for s in signs))
    return next(found, None)


def latest_foreign(folder: Path) -> Foreign | None:
    """The checkpoint that their own code would resume from. Later ones may be unfinished."""
    named = [_named_in(folder / name) for name in TRACKERS if (folder / name).is_file()]
    return max(named, key=lambda each: (each.iteration, each.path.is_dir()), default=None)


def foreign_at(folder: Path, iteration: int) -> Foreign | None:
    names = f"iter_{iteration:07d}", f"global_step{iteration}", f"global_step{iteration}_universal"
    return next((Foreign(iteration, folder / n) for n in names if format_of(folder / n)), None)


def _named_in(tracker: Path) -> Foreign:
    with tracker.open(encoding="utf-8-sig", errors="replace") as file:
        word, folder = file.read(1000).strip(), tracker.parent
    if re.fullmatch(r"[0-9]{1,15}", word):
        return foreign_at(folder, int(word)) or Foreign(int(word), folder / f"iter_{int(word):07d}")
    if not re.fullmatch(r"\w[\w.+-]*", word):
        raise UserError(f"{tracker} names no checkpoint. Write the latest whole one's name there.")
    word = "release" if word.lower() == "release" else word
    number = FOLDER_NAME.fullmatch(word)
    return Foreign(int(number[1] or 0) if number else 0, folder / word)
