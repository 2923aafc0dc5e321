"""`megatron inspect`"""

from collections.abc import Iterable, Sequence
from pathlib import Path

from megatron.config.commands import InspectConfig
from megatron.config.errors import UserError
from megatron.config.flags.parser import parse_flags


def run(argv: Sequence[str]) -> None:
    config = parse_flags("inspect", InspectConfig, argv)
    path = config.path.parent if config.path.name == "manifest.json" else config.path
    (_inspect_checkpoints if path.is_dir() else _inspect_dataset)(path, config.quick)


def _inspect_checkpoints(folder: Path, quick: bool) -> None:
    from megatron.checkpoint.folder import is_checkpoint, list_checkpoints
    from megatron.checkpoint.inspection import check_checkpoint, describe_checkpoint
    from megatron.checkpoint.load import Checkpoint

    paths = (
        [folder] if is_checkpoint(folder) else [*list_checkpoints(folder, "the folder").values()]
    )
    if not paths:
        raise UserError(f"{folder} holds no checkpoint. For a dataset, give its prefix.")
    latest, faults = None, []
    for path in paths:
        try:
            checkpoint = Checkpoint(path)
            if not quick:
                check_checkpoint(checkpoint)
            latest, verdict = checkpoint, "its files are there" if quick else "good"
        except UserError as error:
            faults.append(error)
            verdict = "damaged"
        print(f"{path}: {verdict}", flush=True)
    if latest:
        print(f"\n{latest.path}")
        _print(describe_checkpoint(latest))
    if faults:
        raise UserError("\n".join(map(str, faults)))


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
