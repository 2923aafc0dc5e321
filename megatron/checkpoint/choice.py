"""Which checkpoint a run starts from: the latest good one, or the one to rewind to."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from megatron.checkpoint.folder import foreign_checkpoints, is_checkpoint, list_checkpoints
from megatron.checkpoint.foreign import TRACKERS, Foreign, foreign_at, format_of, latest_foreign
from megatron.checkpoint.load import Checkpoint
from megatron.checkpoint.manifest import Damaged
from megatron.checkpoint.retention import SET_ASIDE
from megatron.config.errors import UserError
from megatron.config.run import CheckpointConfig
from megatron.data.nodes import exists


class Choice(NamedTuple):
    """The checkpoint that a run starts from, and what follows from that choice."""

    #: None if it is `foreign`, or if --load is also --save and is still empty.
    checkpoint: Checkpoint | None
    #: Later checkpoints in --save, which must be set aside.
    superseded: tuple[Path, ...] = ()
    notices: tuple[str, ...] = ()
    #: The folder of Megatron's or DeepSpeed's checkpoint, if that is the one.
    foreign: Path | None = None


def choose_checkpoint(config: CheckpointConfig, damage: Sequence[Damaged] = ()) -> Choice:
    """Choose among --load's checkpoints, passing over the `damage` that loading has found."""
    load, wanted = config.load, config.load_iteration
    assert load
    if exists(load) and ((is_ours := is_checkpoint(load)) or format_of(load)):
        if wanted:
            raise UserError(f"--load {load} is one checkpoint already. Drop --load-iteration.")
        return Choice(_open(load, damage)) if is_ours else Choice(None, foreign=load)
    paths, theirs = list_checkpoints(load, "--load"), latest_foreign(load)
    if not (paths or theirs or (wanted and foreign_at(load, wanted))):
        return _without_checkpoints(load, config)

    numbers = {path: number for number, path in paths.items()}
    checkpoint, found = _latest_good(list(paths.values()), damage)
    notices = [f"{each.finding}. Falling back to an earlier checkpoint." for each in found]
    if wanted and checkpoint and config.loads_own_saves and _has_rewound(checkpoint, wanted):
        notices.append(f"--load-iteration {wanted} has been applied, and is not applied again.")
    elif wanted in paths:
        checkpoint = _open(paths[wanted], damage)
    elif wanted:
        if not (theirs := foreign_at(load, wanted)):
            names = [
                *(path.name for path in foreign_checkpoints(load)),
                *(path.name for path in paths.values()),
            ]
            held = ", ".join(names[-20:])
            raise UserError(f"--load-iteration is {wanted}, but {load} holds {held}. Choose one.")
        checkpoint = None
    elif checkpoint and theirs and _is_new(theirs, checkpoint):
        if theirs.iteration > numbers[checkpoint.path]:
            checkpoint = None
        else:
            notices.append(
                f"Megatron's tracker names {theirs.path.name}, but {checkpoint.path.name} is "
                "later. To go back, use --load-iteration."
            )
    elif not (checkpoint or theirs):
        findings = "; ".join(each.finding for each in found)
        raise UserError(f"{load} holds no good checkpoint: {findings}. Restore one from a backup.")

    start = (numbers[checkpoint.path], checkpoint.path) if checkpoint else theirs
    assert start
    iteration, chosen = start
    later = [path for number, path in paths.items() if number >= iteration and path != chosen]
    superseded = tuple(later) if config.loads_own_saves else ()
    return Choice(checkpoint, superseded, tuple(notices), None if checkpoint else chosen)


def _without_checkpoints(load: Path, config: CheckpointConfig) -> Choice:
    if load.exists() and (untracked := foreign_checkpoints(load)):
        raise UserError(
            f"{load} holds {untracked[-1].name}, but no {' or '.join(TRACKERS[:2])} says that its "
            f"save was finished. If it was, give that folder itself: {untracked[-1]}"
        )
    if config.loads_own_saves and not config.load_iteration:
        _require_none_set_aside(load)
        return Choice(None, notices=(f"{load} holds no checkpoint yet: starting afresh.",))
    problem = "holds no checkpoint" if load.exists() else "does not exist"
    fix = ", or to start afresh, drop --load or give --save the same folder"
    raise UserError(
        f"--load {load} {problem}. Correct the path{fix * (not config.load_iteration)}."
    )


def _is_new(theirs: Foreign, latest: Checkpoint) -> bool:
    """Whether their tracker has changed since our latest checkpoint was saved beside it."""
    return latest.manifest.run.get("beside") != theirs.iteration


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
