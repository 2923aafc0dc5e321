"""Fills any layout's pieces from the slices that any other layout stored."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from megatron.checkpoint.manifest import (
    MANIFEST,
    Manifest,
    Slice,
    checksum,
    damaged,
    rank_file,
    slice_key,
)
from megatron.config.errors import UserError
from megatron.parallel.boxes import Shape
from megatron.parallel.weight import Piece


class Checkpoint:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = Manifest.read(path / MANIFEST)

    def check_fits(self, shapes: Mapping[str, Shape]) -> None:
        """The model must have exactly the stored tensors, and their files must be there."""
        tensors = self.manifest.tensors
        for name in sorted({*shapes, *tensors}):
            stored = tensors[name].shape if name in tensors else "absent"
            if stored != shapes.get(name, "absent"):
                raise UserError(
                    f"{name} is {shapes.get(name, 'absent')} in this model, but {stored} in "
                    f"{self.path}. Use the model that it was trained with."
                )
        for rank in {
            s.rank for t in tensors.values() for of_kind in t.slices.values() for s in of_kind
        }:
            if not rank_file(self.path, rank).is_file():
                raise damaged(rank_file(self.path, rank), "the file is missing")

    def fill(self, pieces: Iterable[tuple[str, Piece]]) -> None:
        """Reads only the slices that overlap the pieces, one at a time."""
        wanted: dict[tuple[str, str], list[Piece]] = defaultdict(list)
        for kind, piece in pieces:
            wanted[kind, piece.name].append(piece)
        for (kind, name), of_tensor in wanted.items():
            if (slices := self.manifest.tensors[name].slices.get(kind)) is None:
                raise UserError(f"{self.path} has no {kind} for {name}. Add --no-load-optim.")
            for stored in slices:
                if met := [each for each in of_tensor if each.box.overlap(stored.box).volume]:
                    values = self._read(kind, name, stored)
                    for piece in met:
                        common = piece.box.overlap(stored.box)
                        piece.values[common.within(piece.box)] = values[common.within(stored.box)]

    def _read(self, kind: str, name: str, stored: Slice) -> Tensor:
        path = rank_file(self.path, stored.rank)
        try:
            # safetensors calls any file that it may not open missing; Python gives the cause.
            with path.open("rb"), safe_open(path, "pt") as file:
                values = file.get_tensor(slice_key(kind, name, stored.box))
        except SafetensorError as error:
            raise damaged(path, str(error)) from None
        is_as_stated = values.dtype == torch.float32 and values.shape == stored.box.shape
        if not is_as_stated or checksum(values) != stored.crc32:
            raise damaged(path, f"the {kind} of {name} does not match its checksum")
        return values
