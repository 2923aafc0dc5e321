"""What a --save or --load folder holds: our checkpoints, nothing, or another framework's."""

import re
from collections.abc import Collection
from pathlib import Path

from megatron.checkpoint.foreign import FOLDER_NAME, format_of, latest_foreign
from megatron.checkpoint.manifest import MANIFEST, TOKENIZER_FOLDER
from megatron.config.errors import UserError
from megatron.data.nodes import exists

#: Ours takes this ending where one of Megatron's has its name.
_BESIDE = ".megatron3d"
_ITERATION = re.compile(rf"iter_(\d{{7,}})(?:{re.escape(_BESIDE)})?")
_UNREADABLE = {
    "Hugging Face": r"(adapter_)?model.*\.safetensors|pytorch_model.*\.bin|checkpoint-\d+",
    "torch.distributed.checkpoint": r"step-\d+",
    "PyTorch": r".*\.(pt|pth|ckpt)",
}


def checkpoint_path(folder: Path, iteration: int) -> Path:
    path = folder / f"iter_{iteration:07d}"
    is_theirs = path.exists() and not is_checkpoint(path)
    return path.with_name(path.name + _BESIDE) if is_theirs else path


def is_checkpoint(path: Path) -> bool:
    """Whether a path is one of our checkpoints, though maybe a damaged one."""
    if (path / MANIFEST).is_file() or any(path.glob("rank_*.safetensors")):
        return True
    is_named_so = bool(_ITERATION.fullmatch(path.name)) and path.is_dir()
    return is_named_so and [entry.name for entry in path.iterdir()] == [TOKENIZER_FOLDER]  # purged


def own_checkpoints(folder: Path) -> dict[int, Path]:
    """Our checkpoints in a folder, by iteration, in rising order."""
    named = ((_ITERATION.fullmatch(entry.name), entry) for entry in folder.iterdir())
    return dict(
        sorted((int(name[1]), path) for name, path in named if name and is_checkpoint(path))
    )


def foreign_checkpoints(folder: Path) -> list[Path]:
    """Those of Megatron and DeepSpeed in a folder, finished or not, in rising order."""
    named = ((FOLDER_NAME.fullmatch(entry.name), entry) for entry in folder.iterdir())
    theirs = ((int(name[1] or 0), path) for name, path in named if name and format_of(path))
    return [path for _, path in sorted(theirs)]


def list_checkpoints(folder: Path, flag: str) -> dict[int, Path]:
    """Like `own_checkpoints`, but refuses the folder of a framework whose files we cannot read."""
    if not exists(folder):
        return {}
    if not folder.is_dir():
        raise UserError(f"{flag} {folder} is a file. Give it a folder.")
    if format_of(folder.absolute().parent) and flag != "--save":
        raise UserError(f"{flag} {folder} is one part of a checkpoint. Give the folder above it.")
    for entry in [] if latest_foreign(folder) else sorted(folder.iterdir()):
        maker = _framework(entry.name)
        if maker == "Hugging Face" and flag != "--save" and (folder / "config.json").exists():
            raise UserError(
                f"{flag} {folder} holds a Hugging Face model, not a checkpoint of ours. Train "
                f"from it with --pretrained-checkpoint {folder}, or import it with "
                "`megatron convert --from-hf`."
            )
        if maker:
            raise UserError(
                f"{flag} {folder} holds a {maker} checkpoint ({entry.name}), which megatron3d "
                "neither reads nor overwrites. Use another folder."
            )
    return own_checkpoints(folder)


def check_can_save(
    folder: Path, loaded: Path | None = None, iteration: int = 0, superseded: Collection[Path] = ()
) -> None:
    """Refuses a folder of checkpoints, unless a run at `iteration` of `loaded` continues them."""
    if is_checkpoint(folder) or format_of(folder):
        raise UserError(f"--save {folder} is itself a checkpoint. Use the folder above it.")
    leaving = {path.name for path in superseded}
    staying = {n: p for n, p in list_checkpoints(folder, "--save").items() if p.name not in leaving}
    theirs = foreign_checkpoints(folder) if folder.exists() else []
    is_from_here = bool(loaded and folder.exists() and loaded.absolute().parent.samefile(folder))
    if not staying:
        if theirs and not is_from_here:
            raise UserError(
                f"--save {folder} already holds {theirs[-1].name}, of Megatron or DeepSpeed, which "
                "this does not continue. Save elsewhere, or to train on from it, give the same "
                "folder as --load."
            )
        return
    latest = max(staying)
    continues = loaded and loaded.samefile(staying[latest]) and iteration == latest
    if not (continues or (is_from_here and iteration > latest)):
        raise UserError(
            f"--save {folder} already holds iteration {latest}, which this run does not "
            f"continue. To do that, use --load {folder} without --finetune. Or save elsewhere."
        )


def _framework(name: str) -> str | None:
    return next((maker for maker, names in _UNREADABLE.items() if re.fullmatch(names, name)), None)
