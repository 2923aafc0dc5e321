"""Every rank writes its own slices, and one rename commits them all."""

import contextlib
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError

from megatron.checkpoint.manifest import (
    MANIFEST,
    TOKENIZER_FOLDER,
    Manifest,
    Slice,
    StoredTensor,
    checksum,
    rank_file,
    slice_key,
)
from megatron.config.errors import UserError
from megatron.data.files import JSON, lock
from megatron.data.tokenizer import Tokenizer
from megatron.parallel.boxes import Shape
from megatron.parallel.weight import Piece
from megatron.parallel.world import World

_LOCK = ".lock"

#: Name, global shape, kind of state and slice.
_Entry = tuple[str, Shape, str, Slice]


@contextlib.contextmanager
def claimed(folder: Path, world: World) -> Iterator[None]:
    """Keeps other jobs from saving there. The lock ends with rank 0, however that dies."""
    with contextlib.ExitStack() as stack:
        with world.together():
            if world.rank == 0:
                folder.mkdir(parents=True, exist_ok=True)
                try:
                    lock(stack.enter_context((folder / _LOCK).open("ab")), wait=False)
                except BlockingIOError:
                    raise UserError(
                        f"another job is saving to {folder}. Let it end, or use another --save."
                    ) from None
        _check_all_can_write(folder, world)
        yield


def _check_all_can_write(folder: Path, world: World) -> None:
    """Before the first step, so that no work is lost at the first save."""
    probe = folder / "iter_0.partial"
    with world.together():
        if world.rank == 0:
            probe.mkdir(exist_ok=True)
    with world.together():
        try:
            rank_file(probe, world.rank).touch()
        except FileNotFoundError:
            raise UserError(
                f"rank {world.rank} does not see rank 0's --save {folder}. "
                "Use a file system that all nodes share."
            ) from None
    if world.rank == 0:
        shutil.rmtree(probe)


def save_checkpoint(
    path: Path, pieces: Iterable[tuple[str, Piece]], run: JSON, tokenizer: Tokenizer, world: World
) -> None:
    """Every rank calls it. If any fails, all do, and `path` does not appear."""
    staging = path.with_name(f"{path.name}.partial")
    with world.together():
        if world.rank == 0:
            for abandoned in path.parent.glob("iter_[0-9]*.partial"):
                shutil.rmtree(abandoned)
            staging.mkdir(parents=True)
    with world.together():
        entries = _write_slices(staging, world.rank, pieces)
    of_ranks = world.control.exchange(entries)
    with world.together():
        if world.rank == 0:
            tokenizer.save(staging / TOKENIZER_FOLDER)
            (staging / MANIFEST).write_bytes(Manifest(run, _by_name(of_ranks)).to_bytes())
            _commit(staging, path, world.topology.size)


def _write_slices(folder: Path, rank: int, pieces: Iterable[tuple[str, Piece]]) -> list[_Entry]:
    tensors, entries = {}, []
    for kind, (name, shape, box, values) in pieces:
        stored = tensors[slice_key(kind, name, box)] = values.to("cpu", torch.float32)
        entries.append((name, shape, kind, Slice(rank, box, checksum(stored))))
    path = rank_file(folder, rank)
    path.touch()
    usual_mode = path.stat().st_mode  # safetensors would hide the file from the user's group
    try:
        safetensors.torch.save_file(tensors, path)
    except SafetensorError as error:
        raise UserError(f"cannot write {path}: {error}. Check the disk's space.") from None
    path.chmod(usual_mode)
    _flush(path)
    return entries


def _by_name(of_ranks: list[list[_Entry]]) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for name, shape, kind, stored in (entry for entries in of_ranks for entry in entries):
        tensors.setdefault(name, StoredTensor(shape, {})).slices.setdefault(kind, []).append(stored)
    return tensors


def _commit(staging: Path, path: Path, ranks: int) -> None:
    for rank in range(ranks):
        _flush(rank_file(staging, rank))  # also shows that rank 0 sees the same file system
    for written in *(staging / TOKENIZER_FOLDER).iterdir(), staging / MANIFEST, staging:
        _flush(written)
    staging.rename(path)
    _flush(path.parent)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
