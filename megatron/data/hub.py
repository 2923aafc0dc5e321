"""Finds the folder of a Hugging Face model, on disk or on the Hub.

A name on the Hub is `owner/model`, perhaps with `@revision`. Once its commit is known it is pinned,
as `owner/model@revision:commit`. No name of a branch or tag can hold a colon.
"""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from megatron.config.errors import UserError

_DEFAULT_BRANCH = "main"
_LFS_POINTER = b"version https://git-lfs"


def is_local(name: str) -> bool:
    """Whether a name is a path, not a Hub name. A misspelt path must not go to the network."""
    repository = name.partition("@")[0]
    starts = (Path(each.partition("/")[0]) for each in (name, repository))
    return repository.count("/") > 1 or name.startswith((".", "~")) or any(map(Path.exists, starts))


def split_name(name: str) -> tuple[str, str]:
    """A Hub name's repository, and the revision to ask for: its commit, if it is pinned."""
    repository, at, revision = name.partition("@")
    revision = revision.rpartition(":")[2] if at else _DEFAULT_BRANCH
    if not revision.strip():
        raise UserError(f"the revision of {name} is empty. Is a variable in your script unset?")
    return repository, revision


def pinned(name: str, folder: Path) -> str:
    """The name that will always mean the files that `locate` found in this folder."""
    if is_local(name):
        return name
    repository, revision = split_name(name)
    return name if revision == folder.name else f"{repository}@{revision}:{folder.name}"


def unpinned(name: str) -> str:
    """A name as it was typed, before `pinned` added its commit."""
    return name if is_local(name) else name.partition(":")[0].removesuffix(f"@{_DEFAULT_BRANCH}")


def refuse_pointer(path: Path) -> None:
    """Refuses what `git clone` leaves in place of a large file when Git LFS is not installed."""
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise UserError(
                f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its "
                "folder, or give the model's name on the Hub."
            )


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
        folder, at, _ = name.rpartition("@")
        if at and Path(folder).is_dir() and not Path(name).exists():
            raise UserError(f"{name} names a revision of a folder. Only a Hub name can have one.")
        return Path(name)
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import (
        GatedRepoError,
        LocalEntryNotFoundError,
        RevisionNotFoundError,
    )

    repository, revision = split_name(name)
    fetch = partial(snapshot_download, repository, revision=revision, allow_patterns=[*patterns])
    # What it raises depends on its version's HTTP client.
    with contextlib.suppress(Exception):
        cached = Path(fetch(local_files_only=True))
        if suffices(cached):
            return cached
    try:
        return Path(fetch())
    except RevisionNotFoundError:
        raise UserError(
            f"{repository} has no branch, tag or commit {revision}. Its page on the Hub lists them."
        ) from None
    except GatedRepoError:
        raise UserError(
            f"{repository} is gated. Accept its terms at https://huggingface.co/{repository}, and "
            "log in with `hf auth login` or set HF_TOKEN."
        ) from None
    except LocalEntryNotFoundError:
        raise UserError(
            f"{name} is not a folder here, is not whole in the cache, and the Hugging Face Hub "
            "cannot be reached or denies access. Run the command once where the Hub answers, or "
            "give the model's folder."
        ) from None
    except Exception as error:
        raise UserError(
            f"{name} is not a folder here, and the Hugging Face Hub did not supply it "
            f"({type(error).__name__}). Check the name, log in if the model is private, or give "
            "the folder that holds its files."
        ) from None
