"""`megatron inspect`"""

from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path

from megatron.config.commands import InspectConfig
from megatron.config.errors import UserError
from megatron.config.flags.parser import parse_flags
from megatron.config.printable import printable


def run(argv: Sequence[str]) -> None:
    config = parse_flags("inspect", InspectConfig, argv)
    is_part = config.path.name == "manifest.json" or config.path.suffix in (".pt", ".distcp")
    path = config.path.parent if is_part else config.path
    (_inspect_checkpoints if path.is_dir() else _inspect_dataset)(path, config.quick)


def _inspect_checkpoints(folder: Path, quick: bool) -> None:
    from megatron.checkpoint.folder import foreign_checkpoints, is_checkpoint, list_checkpoints
    from megatron.checkpoint.foreign import format_of

    paths = [folder]
    if not (is_checkpoint(folder) or format_of(folder)):
        ours = list_checkpoints(folder, "the folder").values()
        paths = [*(path for path in foreign_checkpoints(folder) if path not in ours), *ours]
    if not paths:
        raise UserError(f"{folder} holds no checkpoint. For a dataset, give its prefix.")
    latest, faults = None, []
    for path in paths:
        try:
            latest = path, _examine(path, quick)
            whole = "good" if is_checkpoint(path) else "readable"  # Theirs have no checksums.
            verdict = "its files are there" if quick else whole
        except UserError as error:
            faults.append(error)
            verdict = "damaged" if is_checkpoint(path) else "cannot be read"
        print(f"{path}: {verdict}", flush=True)
    if latest:
        print(f"\n{latest[0]}")
        _print(latest[1])
    if faults:
        raise UserError("\n".join(map(str, faults)))


def _examine(path: Path, quick: bool) -> Iterable[tuple[str, str]]:
    """Checks one checkpoint, and gives its description."""
    from megatron.checkpoint.folder import is_checkpoint
    from megatron.checkpoint.inspection import check_checkpoint, describe_checkpoint
    from megatron.checkpoint.load import Checkpoint
    from megatron.launch.open_files import raise_soft_limit
    from megatron.pretrained.foreign.inspection import examine_foreign
    from megatron.training.rollbacks import all_rollbacks, rollbacks_from_json

    if not is_checkpoint(path):
        return examine_foreign(path, quick)
    checkpoint = Checkpoint(path)
    if not quick:
        raise_soft_limit()
        check_checkpoint(checkpoint)
    own = rollbacks_from_json(checkpoint.manifest.run.get("rollbacks", []))
    rollbacks = [("rollback", printable(str(each))) for each in all_rollbacks(path, own)]
    return chain(describe_checkpoint(checkpoint), rollbacks)


def _inspect_dataset(prefix: Path, quick: bool) -> None:
    from megatron.data.indexed import IndexedDataset
    from megatron.data.inspection import check_ids, describe_dataset

    dataset = IndexedDataset(prefix)
    _print(describe_dataset(dataset))
    if not quick:
        _print([("largest id", f"{check_ids(dataset):,}")])


def _print(rows: Iterable[tuple[str, str]]) -> None:
    for label, text in rows:
        print(f"{label:<13}{text}", flush=True)
