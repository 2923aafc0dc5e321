"""Fills any layout's shards from the slices that any other layout stored."""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from pathlib import Path

from megatron.checkpoint.manifest import MANIFEST, Damaged, Manifest, Slice, rank_file
from megatron.checkpoint.slices import check_slice, read_slice
from megatron.config.errors import UserError
from megatron.data.files import digest
from megatron.optim.rules import BUFFER, WEIGHT
from megatron.parallel.boxes import Shape
from megatron.parallel.placement import Shard


class Checkpoint:
    """A checkpoint on disk. Opening it checks its manifest, and that its files are there."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = Manifest.read(path / MANIFEST)
        self._checked: set[tuple[str, str, Slice]] = set()
        self.files = [rank_file(path, rank) for rank in sorted(self.manifest.ranks())]
        if missing := next((file for file in self.files if not file.exists()), None):
            raise Damaged(missing, "the file is missing")

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the weights' checksums, so no weight is read."""
        tensors = self.manifest.tensors.items()
        return digest({name: [s.crc32 for s in t.slices.get(WEIGHT, ())] for name, t in tensors})

    @property
    def own_layers(self) -> list[str]:
        """The layers in which its model departs from the GPT of its flags."""
        return self.manifest.run.get("own_layers", [])

    def shapes(self, prefix: str = "") -> dict[str, Shape]:
        """The weights' shapes, of the run's model or of one stored beside it as `PREFIX/NAME`."""
        tensors = self.manifest.tensors.items()
        parts = ((name.rpartition("/"), t.shape) for name, t in tensors if BUFFER not in t.slices)
        return {name: shape for (owner, _, name), shape in parts if owner == prefix}

    def check_fits(self, shapes: Mapping[str, Shape], prefix: str = "") -> None:
        """Refuse a model that does not have exactly the stored tensors."""
        tensors = self.shapes(prefix)
        for name in sorted({*shapes, *tensors}):
            stored = tensors.get(name, "absent")
            if stored != shapes.get(name, "absent"):
                raise UserError(
                    f"{name} is {shapes.get(name, 'absent')} in this model, but {stored} in "
                    f"{self.path}. Use the model that it was trained with."
                )

    def check_values(self) -> None:
        """Read every slice, and compare it with its checksum."""
        for name, tensor in self.manifest.tensors.items():
            for kind, slices in tensor.slices.items():
                for stored in slices:
                    self._check(kind, name, stored)

    def fill(
        self, shards: Iterable[tuple[str, Shard]], progress: Callable[[], None] = lambda: None
    ) -> None:
        """Copy the stored values into the shards, reading only the slices that overlap them."""
        for kind, (name, _, box, values) in shards:
            if (slices := self.manifest.tensors[name].slices.get(kind)) is None:
                raise UserError(
                    f"{self.path} has no {kind} for {name}. Give any --param-groups that it was "
                    "trained with. Otherwise add --no-load-optim."
                )
            for stored in slices:
                if (common := box.overlap(stored.box)).volume:
                    self._check(kind, name, stored)
                    values[common.within(box)] = read_slice(self.path, kind, name, stored, common)
            progress()

    def _check(self, kind: str, name: str, stored: Slice) -> None:
        if (kind, name, stored) not in self._checked:
            check_slice(self.path, kind, name, stored)
            self._checked.add((kind, name, stored))
