"""Which checkpoint a run starts from: the latest good one, or the one to rewind to."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from megatron.checkpoint.folder import is_checkpoint, list_checkpoints
from megatron.checkpoint.load import Checkpoint
from megatron.checkpoint.manifest import Damaged
from megatron.checkpoint.retention import SET_ASIDE
from megatron.config.errors import UserError
from megatron.config.run import CheckpointConfig


class Choice(NamedTuple):
    """The checkpoint that a run starts from, and what follows from that choice."""

    #: None if --load is also --save and is still empty.
    checkpoint: Checkpoint | None
    #: Later checkpoints in --save, which must be set aside.
    superseded: tuple[Path, ...] = ()
    notices: tuple[str, ...] = ()


def choose_checkpoint(config: CheckpointConfig, damage: Sequence[Damaged] = ()) -> Choice:
    """Choose among --load's checkpoints, passing over the `damage` that loading has found."""
    load, wanted = config.load, config.load_iteration
    assert load
    if is_checkpoint(load):
        if wanted:
            raise UserError(f"--load {load} is one checkpoint already. Drop --load-iteration.")
        return Choice(_open(load, damage))
    paths = list_checkpoints(load, "--load")
    if not paths and not wanted and config.loads_own_saves:
        _require_none_set_aside(load)
        return Choice(None, notices=(f"{load} holds no checkpoint yet: starting afresh.",))
    if not paths:
        problem = "holds no checkpoint" if load.exists() else "does not exist"
        fix = "" if wanted else ", or to start afresh, drop --load or give --save the same folder"
        raise UserError(f"--load {load} {problem}. Correct the path{fix}.")

    checkpoint, found = _latest_good(list(paths.values()), damage)
    notices = [f"{each.finding}. Falling back to an earlier checkpoint." for each in found]
    if wanted and checkpoint and config.loads_own_saves and _has_rewound(checkpoint, wanted):
        notices.append(f"--load-iteration {wanted} has been applied, and is not applied again.")
    elif wanted:
        if wanted not in paths:
            held = ", ".join(map(str, list(paths)[-20:]))
            raise UserError(f"--load-iteration is {wanted}, but {load} holds {held}. Choose one.")
        checkpoint = _open(paths[wanted], damage)
    elif checkpoint is None:
        findings = "; ".join(each.finding for each in found)
        raise UserError(f"{load} holds no good checkpoint: {findings}. Restore one from a backup.")

    ordered = list(paths.values())
    later = ordered[ordered.index(checkpoint.path) + 1 :] if config.loads_own_saves else []
    return Choice(checkpoint, tuple(later), tuple(notices))


def _latest_good(
    paths: list[Path], damage: Sequence[Damaged]
) -> tuple[Checkpoint | None, list[Damaged]]:
    found: list[Damaged] = []
    for path in reversed(paths):
        try:
            return _open(path, damage), found
        except Damaged as error:
            found.append(error)
    return None, found


def _open(path: Path, damage: Sequence[Damaged]) -> Checkpoint:
    if known := next((each for each in damage if each.file.parent == path), None):
        raise known
    return Checkpoint(path)


def _has_rewound(latest: Checkpoint, iteration: int) -> bool:
    """Whether the latest checkpoint was saved by a run that had this --load-iteration."""
    return latest.manifest.run["flags"].get("load_iteration") == iteration


def _require_none_set_aside(folder: Path) -> None:
    if any(folder.glob(f"{SET_ASIDE}/iter_*")):
        raise UserError(
            f"{folder} holds no checkpoint but those in {SET_ASIDE}/. Move one back, or to start "
            "afresh, use another folder."
        )
