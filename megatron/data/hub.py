"""Finds the folder of a Hugging Face model, on disk or on the Hub."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path

from megatron.config.errors import UserError


def is_local(name: str) -> bool:
    """Whether a name is a path, not a Hub name. A misspelt path must not go to the network."""
    owner, *rest = name.split("/")
    return len(rest) > 1 or name.startswith((".", "~")) or Path(owner).exists()


def knows_about(snapshot: Path, files: Sequence[str]) -> bool:
    """Whether the cache has each of these files, or has recorded that the model lacks it."""
    cache, commit = snapshot.parent.parent, snapshot.name
    # With the repository's listing at hand, the library itself refuses a partial snapshot.
    if (cache / "trees" / f"{commit}.json").exists():
        return True
    return all(
        (snapshot / file).exists() or (cache / ".no_exist" / commit / file).exists()
        for file in files
    )


def locate(name: str, patterns: Sequence[str], suffices: Callable[[Path], bool]) -> Path:
    """A model's local folder. The Hub is asked only if the cached copy does not suffice."""
    if is_local(name):
        return Path(name)
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import GatedRepoError, LocalEntryNotFoundError

    # What it raises depends on its version's HTTP client.
    with contextlib.suppress(Exception):
        cached = Path(snapshot_download(name, allow_patterns=list(patterns), local_files_only=True))
        if suffices(cached):
            return cached
    try:
        return Path(snapshot_download(name, allow_patterns=list(patterns)))
    except GatedRepoError:
        raise UserError(
            f"{name} is gated. Accept its terms at https://huggingface.co/{name}, and log in with "
            "`hf auth login` or set HF_TOKEN."
        ) from None
    except LocalEntryNotFoundError:
        raise UserError(
            f"{name} is not a folder here, is not whole in the cache, and the Hugging Face Hub "
            "cannot be reached. Run the command once where it can, or give the model's folder."
        ) from None
    except Exception as error:
        raise UserError(
            f"{name} is not a folder here, and the Hugging Face Hub did not supply it "
            f"({type(error).__name__}). Check the name, log in if the model is private, or give "
            "the folder that holds its files."
        ) from None
