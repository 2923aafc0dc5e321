"""What a --save or --load folder holds: our checkpoints, nothing, or another framework's."""

import re
from pathlib import Path

from megatron.checkpoint.manifest import MANIFEST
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


def list_checkpoints(folder: Path, flag: str) -> dict[int, Path]:
    """Ours, by iteration in rising order. Refuses a folder that another framework saves to."""
    if not folder.exists():
        return {}
    if not folder.is_dir():
        raise UserError(f"{flag} {folder} is a file. Give it a folder.")
    ours = {}
    for entry in sorted(folder.iterdir()):
        match = _ITERATION.fullmatch(entry.name)
        if match and (entry / MANIFEST).is_file():
            ours[int(match[1])] = entry
        elif match and any(entry.glob("rank_*.safetensors")):
            raise UserError(
                f"{entry} has lost its {MANIFEST}. Restore it, or move the folder away."
            )
        elif maker := _maker(entry.name):
            raise UserError(
                f"{flag} {folder} holds a {maker} checkpoint ({entry.name}), which megatron3d "
                "neither reads nor overwrites. Use another folder."
            )
    return dict(sorted(ours.items()))


def find_checkpoint(load: Path, save: Path | None) -> Path | None:
    """The one to start from. Only a folder that the run also saves to may hold none."""
    if (load / MANIFEST).is_file():
        return load
    if checkpoints := list_checkpoints(load, "--load"):
        return checkpoints[max(checkpoints)]
    if save is not None and save.resolve() == load.resolve():
        return None
    problem = "holds no checkpoint" if load.exists() else "does not exist"
    raise UserError(
        f"--load {load} {problem}. Correct the path, or to start afresh, drop --load or give "
        "--save the same folder."
    )


def check_can_save(folder: Path, resumed: Path | None) -> None:
    """A folder holds one history: it is empty, or the run goes on from its latest checkpoint."""
    if (folder / MANIFEST).is_file():
        raise UserError(f"--save {folder} is itself a checkpoint. Use the folder above it.")
    if not (checkpoints := list_checkpoints(folder, "--save")):
        return
    latest = max(checkpoints)
    if resumed is None or not resumed.samefile(checkpoints[latest]):
        raise UserError(
            f"--save {folder} already holds iteration {latest}, which this run does not continue. "
            f"To do that, use --load {folder} without --finetune; otherwise save elsewhere."
        )


def _maker(name: str) -> str | None:
    return next((maker for maker, names in _FOREIGN.items() if re.fullmatch(names, name)), None)
