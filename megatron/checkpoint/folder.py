"""What a --save or --load folder holds: our checkpoints, nothing, or another framework's."""

import re
from collections.abc import Collection
from pathlib import Path

from megatron.checkpoint.manifest import MANIFEST, TOKENIZER_FOLDER
from megatron.config.errors import UserError

_ITERATION = re.compile(r"iter_(\d{7,})")
_FOREIGN = {
    "DeepSpeed": r"latest|latest_universal|global_step\d+.*|layer_\d+-model.*",
    "Megatron-LM": r"latest_checkpointed_iteration\.txt|release|iter_\d+|mp_rank_\d+.*",
    "Hugging Face": r"(adapter_)?model.*\.safetensors|pytorch_model.*\.bin|checkpoint-\d+",
    "torch.distributed.checkpoint": r"\.metadata|.*\.distcp|step-\d+",
    "PyTorch": r".*\.(pt|pth|ckpt)",
}


def checkpoint_path(folder: Path, iteration: int) -> Path:
    return folder / f"iter_{iteration:07d}"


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


def list_checkpoints(folder: Path, flag: str) -> dict[int, Path]:
    """Like `own_checkpoints`, but refuses a folder that another framework saves to."""
    if not folder.exists():
        return {}
    if not folder.is_dir():
        raise UserError(f"{flag} {folder} is a file. Give it a folder.")
    entries, ours = sorted(folder.iterdir()), own_checkpoints(folder)
    for entry in entries:
        # One of ours that a running job has just removed is nobody's.
        if (maker := _framework(entry.name)) and not is_checkpoint(entry) and entry.exists():
            if maker == "Hugging Face" and flag != "--save" and (folder / "config.json").exists():
                raise UserError(
                    f"{flag} {folder} holds a Hugging Face model, not a checkpoint of ours. Train "
                    f"from it with --pretrained-checkpoint {folder}, or import it with "
                    "`megatron convert --from-hf`."
                )
            raise UserError(
                f"{flag} {folder} holds a {maker} checkpoint ({entry.name}), which megatron3d "
                "neither reads nor overwrites. Use another folder."
            )
    return ours


def check_can_save(folder: Path, resumed: Path | None, superseded: Collection[Path] = ()) -> None:
    """Refuse a folder with checkpoints, unless the run continues its latest."""
    if is_checkpoint(folder):
        raise UserError(f"--save {folder} is itself a checkpoint. Use the folder above it.")
    leaving = {path.name for path in superseded}
    staying = {n: p for n, p in list_checkpoints(folder, "--save").items() if p.name not in leaving}
    if staying and not (resumed and resumed.samefile(staying[max(staying)])):
        raise UserError(
            f"--save {folder} already holds iteration {max(staying)}, which this run does not "
            f"continue. To do that, use --load {folder} without --finetune. Or save elsewhere."
        )


def _framework(name: str) -> str | None:
    return next((maker for maker, names in _FOREIGN.items() if re.fullmatch(names, name)), None)
