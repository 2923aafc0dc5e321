"""Writes a checkpoint so that it is whole or absent, even if the job is killed.

Each rank writes its shards to its own file in iter_N.partial. Rank 0 gathers their boxes and
checksums into the table, writes the manifest, flushes both, and renames the folder to iter_N.
"""

import contextlib
import math
import shutil
from collections.abc import Iterator
from pathlib import Path

from megatron.checkpoint.manifest import MANIFEST, TABLE, TOKENIZER_FOLDER, Manifest, rank_file
from megatron.checkpoint.slices import Read, Shards, write_slices
from megatron.checkpoint.table import Listing, drained, write_table
from megatron.config.errors import UserError
from megatron.data.files import JSON, flush_paths
from megatron.data.lease import leased, require_lease
from megatron.data.nodes import appears
from megatron.data.tokenizer import Tokenizer
from megatron.parallel.group import Group

_LOCK = ".lock"


@contextlib.contextmanager
def claimed(folder: Path, ranks: Group) -> Iterator[None]:
    """Keep other jobs from saving to a folder, for as long as rank 0 lives."""
    with contextlib.ExitStack() as stack:
        with ranks.together():
            if ranks.rank == 0:
                folder.mkdir(parents=True, exist_ok=True)
                try:
                    stack.enter_context(leased(folder / _LOCK, ranks.heartbeat.beat))
                except BlockingIOError:
                    raise UserError(
                        f"another job is saving to {folder}. Let it end, or use another --save."
                    ) from None
        _check_all_can_write(folder, ranks)
        yield


def require_claim(folder: Path) -> None:
    """Stops a job whose folder another has taken over. Only rank 0 can tell."""
    require_lease(folder / _LOCK)


def was_ever_claimed(folder: Path) -> bool:
    return (folder / _LOCK).exists()


def first_claimed(folder: Path) -> float:
    """When a run first started to save there. Nothing writes to the lock's file."""
    return (folder / _LOCK).stat().st_mtime if was_ever_claimed(folder) else math.inf


def _check_all_can_write(folder: Path, ranks: Group) -> None:
    """Check before the first step that every rank can write, so that no work is lost."""
    probe = folder / "iter_0.partial"
    with ranks.together():
        if ranks.rank == 0:
            probe.mkdir(exist_ok=True)
    with ranks.together():
        _require_shared(probe, 0, ranks)
        rank_file(probe, ranks.rank).touch()
    if ranks.rank == 0:
        _remove_unfinished(folder)


def _require_shared(path: Path, maker: int, ranks: Group) -> None:
    if not appears(path, ranks.heartbeat.beat):
        raise UserError(
            f"rank {ranks.rank} does not see rank {maker}'s --save: it has no {path}. "
            "Use a file system that all nodes share."
        )


def save_checkpoint(
    path: Path,
    shards: Shards,
    run: JSON,
    tokenizer: Tokenizer,
    ranks: Group,
    read: Read | None = None,
) -> None:
    """Write one checkpoint, on all ranks together. If any fails, all do, and nothing is left."""
    staging = path.with_name(f"{path.name}.partial")
    try:
        with ranks.together():
            if ranks.rank == 0:
                require_claim(path.parent)
                _remove_unfinished(path.parent)
                staging.mkdir(parents=True)
        with ranks.together():
            _require_shared(staging, 0, ranks)
            listing = Listing.of(write_slices(staging, ranks, shards, read))
        listings = ranks.gather(listing)
        with ranks.together():
            if ranks.rank == 0:
                require_claim(path.parent)
                tokenizer.save(staging / TOKENIZER_FOLDER)
                with (staging / TABLE).open("wb") as table:
                    manifest = Manifest(run, write_table(table, drained(listings)), ranks.size)
                (staging / MANIFEST).write_bytes(manifest.to_bytes())
                _commit(staging, path, ranks)
    except UserError:
        with ranks.together():  # the first rank to fail has the launcher stop the others
            if ranks.rank == 0:
                require_claim(path.parent)  # Otherwise it may be another job's.
                shutil.rmtree(staging, ignore_errors=True)
        raise


def _remove_unfinished(folder: Path) -> None:
    for abandoned in folder.glob("iter_[0-9]*.partial"):
        shutil.rmtree(abandoned, ignore_errors=True)  # NFS keeps a file while anyone has it open


def _commit(staging: Path, path: Path, ranks: Group) -> None:
    """Each rank has flushed its own file. One listing shows that all are in this folder."""
    listed = set(staging.iterdir())
    for rank in range(ranks.size):
        if (file := rank_file(staging, rank)) not in listed:
            _require_shared(file, rank, ranks)
    tokenizer = staging / TOKENIZER_FOLDER
    flush_paths(*tokenizer.iterdir(), tokenizer, staging / TABLE, staging / MANIFEST, staging)
    require_claim(path.parent)
    staging.rename(path)
    flush_paths(path.parent)
