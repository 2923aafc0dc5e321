"""Finds the folder of a Hugging Face model, on disk or on the Hub."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path

from megatron.config.errors import UserError


def is_local(name: str) -> bool:
    """A misspelt path should fail as one, not go to the network."""
    owner, *rest = name.split("/")
    return len(rest) > 1 or name.startswith((".", "~")) or Path(owner).exists()


def locate(name: str, patterns: Sequence[str], suffices: Callable[[Path], bool]) -> Path:
    """The Hub is asked only if the cached copy does not suffice: a node may have no internet."""
    if is_local(name):
        return Path(name)
    from huggingface_hub import snapshot_download

    # What it raises depends on its version's HTTP client.
    with contextlib.suppress(Exception):
        cached = Path(snapshot_download(name, allow_patterns=list(patterns), local_files_only=True))
        if suffices(cached):
            return cached
    try:
        return Path(snapshot_download(name, allow_patterns=list(patterns)))
    except Exception as error:
        raise UserError(
            f"{name} is not a folder here, and the Hugging Face Hub did not supply it "
            f"({type(error).__name__}). Check the name, or give the folder that holds its files."
        ) from None
