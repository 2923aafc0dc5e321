"""The one way in which a command publishes an output: a file, a set of files, or a folder.

The command writes a draft in a staging folder. When its `with` block ends without an error, the
draft takes the output's place. A different result that is already there stays, and the draft is
refused, unless `overwrite` is on. The same result again is no error, and touches nothing.
"""

import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from megatron.config.errors import UserError
from megatron.data.files import flush_paths
from megatron.data.lease import has_lease, leased

STAGING = ".megatron3d-partial"
_LOCK = "lock"
_BLOCK = 1 << 20


@contextmanager
def publish_file(path: Path, *, overwrite: bool) -> Iterator[Path]:
    """Gives the path to write in place of `path`. A device or a pipe is written directly."""
    names_descriptor = str(path).startswith(("/dev/std", "/dev/fd/"))
    if names_descriptor or path.is_char_device() or path.is_fifo():
        yield path
        return
    with publish_files([path.resolve() if path.is_symlink() else path], overwrite=overwrite) as one:
        yield one[0]


@contextmanager
def publish_files(
    paths: Sequence[Path], *, overwrite: bool, sidecar: Path | None = None
) -> Iterator[list[Path]]:
    """Gives a path to write for each of some files that belong together, in one folder.

    The last must be one without which the others are no result, since it appears last.
    `sidecar` is one that only describes the others, so it may change where they do not.
    """
    for path in paths:
        if path.is_dir():
            raise UserError(f"{path} is a folder. Name a file instead.")
    with _staging(Path(f"{paths[-1]}{STAGING}"), paths[-1]) as folder:
        drafts = {path: folder / path.name for path in paths}
        yield list(drafts.values())
        _require_whole(folder, paths[-1])
        changed = [path for path, draft in drafts.items() if not _is_same(draft, path)]
        if not overwrite:
            require_vacant(*(path for path in changed if path != sidecar))
        if changed:
            _move({changed[0]: drafts[changed[0]]} if changed == [sidecar] else drafts)


@contextmanager
def publish_folder(
    folder: Path, *, overwrite: bool, last: str, replaces: Sequence[str] = ()
) -> Iterator[Path]:
    """Gives an empty folder to fill in place of `folder`.

    `last` names the file without which the folder is no result. `replaces` has globs for the
    files that another result of this kind may have: overwriting removes them, and no others.
    """
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Name a folder instead.")
    existed = folder.exists()
    is_used = existed and any(each.name != STAGING for each in folder.iterdir())
    if is_used and not overwrite and not (folder / last).exists():
        raise UserError(f"{folder} is not an empty folder. Name another, or add --overwrite.")
    # A folder that exists stays, since a shell may be in it or a disk mounted on it.
    staging = folder / STAGING if existed else Path(f"{folder.resolve()}{STAGING}")
    with _staging(staging, folder) as draft:
        yield draft
        _require_whole(draft, folder)
        files = sorted(filter(Path.is_file, draft.rglob("*")), key=lambda f: f == draft / last)
        if not folder.exists():
            flush_paths(*files)
            draft.rename(folder.resolve())
            return
        drafts = {folder / file.relative_to(draft): file for file in files}
        stale = {old for glob in replaces for old in folder.glob(glob)} - {*drafts, staging}
        if not stale and all(_is_same(file, path) for path, file in drafts.items()):
            return
        if not overwrite and (stale or any(map(_holds_data, drafts))):
            raise conflict(folder)
        _move(drafts, stale)


def refuse_early(draft: Path, path: Path) -> None:
    """Refuse an unfinished draft whose start already differs, to spare the rest of a long job.

    Call it only where `overwrite` is off, for a draft that grows at its end.
    """
    if draft != path and _holds_data(path):
        with draft.open("rb") as new, path.open("rb") as old:
            if not old.read(_BLOCK).startswith(new.read(_BLOCK)):
                raise conflict(path)


def require_vacant(*paths: Path) -> None:
    """Refuse to replace any of these. A result that never repeats can ask before its work."""
    if kept := next(filter(_holds_data, paths), None):
        raise conflict(kept)


def conflict(path: Path) -> UserError:
    return UserError(
        f"{path} already holds something else, which was kept. Choose another name, or add "
        "--overwrite to replace it."
    )


@contextmanager
def _staging(home: Path, output: Path) -> Iterator[Path]:
    """An empty folder in `home`, whose name is fixed so that a rerun clears a killed job's."""
    with ExitStack() as stack:
        try:
            home.parent.mkdir(parents=True, exist_ok=True)
            home.mkdir(exist_ok=True)
            stack.enter_context(leased(home / _LOCK))
        except BlockingIOError:
            raise UserError(
                f"another job is writing {output}. Wait, or choose another name."
            ) from None
        stack.callback(_clear, home)
        for abandoned in home.glob("draft*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        # Under its own name, a job that has lost its lease cannot publish its successor's draft.
        draft = home / f"draft-{uuid.uuid4().hex[:8]}"
        draft.mkdir()
        yield draft


def _require_whole(draft: Path, output: Path) -> None:
    """A job that took this one for dead has removed all that the draft held by then."""
    if not has_lease(draft.parent / _LOCK):
        raise UserError(
            f"{output} was not written, since {draft.parent} was deleted, or another job took it "
            "over while this one was suspended. Check what is there, and run this again if need be."
        )


def _clear(home: Path) -> None:
    if has_lease(home / _LOCK):
        shutil.rmtree(home, ignore_errors=True)


def _holds_data(path: Path) -> bool:
    """Whether a file exists and is not empty, as one from `mktemp` is."""
    return path.is_file() and path.stat().st_size > 0


def _is_same(draft: Path, path: Path) -> bool:
    if not path.is_file() or path.stat().st_size != draft.stat().st_size:
        return False
    with draft.open("rb") as new, path.open("rb") as old:
        return all(block == old.read(_BLOCK) for block in iter(lambda: new.read(_BLOCK), b""))


def _move(drafts: dict[Path, Path], stale: set[Path] | None = None) -> None:
    """Put drafts in place. The last file is removed first, so a mix never passes for a whole."""
    flush_paths(*drafts.values())
    *others, last = drafts
    for path in [last, *(stale or ())] if others or stale else []:
        path.unlink(missing_ok=True)
    for path, draft in drafts.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.replace(path)
