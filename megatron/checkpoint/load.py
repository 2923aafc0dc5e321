"""Fills any layout's shards from the slices that any other layout stored."""

import contextlib
import functools
import io
import os
import resource
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from torch import Tensor

from megatron.checkpoint.manifest import (
    MANIFEST,
    TABLE,
    Damaged,
    Manifest,
    rank_file,
    rank_file_name,
)
from megatron.checkpoint.slices import Header, RankFile, open_part
from megatron.checkpoint.table import Page, Slice, slices_in
from megatron.config.errors import UserError
from megatron.data.files import digest
from megatron.data.nodes import exists
from megatron.optim.rules import BUFFER, WEIGHT
from megatron.parallel.boxes import Box, Shape
from megatron.parallel.placement import Shard

#: Kind of state, name and slice.
_Key = tuple[str, str, Slice]
#: A box of a tensor, and where its values go. Without a place they are only checked.
_Target = tuple[Box, Tensor | None]


class Checkpoint:
    """A checkpoint on disk. Opening it checks its manifest, and that its folder lists its files."""

    def __init__(self, path: Path) -> None:
        self.path, listed = path, set(os.listdir(path))  # noqa: PTH208
        self.manifest = Manifest.read(path / MANIFEST)
        self._checked: set[_Key] = set()
        self._headers: dict[int, Header] = {}
        self._open: dict[str, io.BufferedReader] = {}
        self._most_open = 0
        names = [*map(rank_file_name, range(self.manifest.ranks))]
        for name in [*names, TABLE] if self.manifest.table is None else names:
            if name not in listed and not exists(path / name):
                raise Damaged(path / name, "the file is missing")

    @property
    def files(self) -> list[Path]:
        return [rank_file(self.path, rank) for rank in range(self.manifest.ranks)]

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the weights' pages' checksums. Pages hold those of the slices themselves."""
        tensors = self.manifest.tensors.items()
        return digest({name: [p.crc32 for p in t.kinds.get(WEIGHT, ())] for name, t in tensors})

    @property
    def own_layers(self) -> list[str]:
        """The layers in which its model departs from the GPT of its flags."""
        return self.manifest.run.get("own_layers", [])

    def shapes(self, prefix: str = "") -> dict[str, Shape]:
        """The weights' shapes, of the run's model or of one stored beside it as `PREFIX/NAME`."""
        tensors = self.manifest.tensors.items()
        parts = ((name.rpartition("/"), t.shape) for name, t in tensors if BUFFER not in t.kinds)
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
        with self.kept_open():
            for name, tensor in self.manifest.tensors.items():
                self._load((kind, name, (Box.whole(tensor.shape), None)) for kind in tensor.kinds)

    @contextlib.contextmanager
    def kept_open(self) -> Iterator[None]:
        """For a reader that comes back for each band. Its files take up to half of the limit."""
        self._most_open = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2
        try:
            yield
        finally:
            self._most_open = 0
            while self._open:
                self._open.popitem()[1].close()

    def fill(
        self, shards: Iterable[tuple[str, Shard]], progress: Callable[[], None] = lambda: None
    ) -> None:
        """Copy the stored values into the shards, reading each slice that overlaps them once."""
        self._load(
            ((kind, name, (box, values)) for kind, (name, _, box, values) in shards), progress
        )

    def _load(
        self,
        wanted: Iterable[tuple[str, str, _Target]],
        progress: Callable[[], None] = lambda: None,
    ) -> None:
        by_rank: dict[int, dict[_Key, list[_Target]]] = defaultdict(lambda: defaultdict(list))
        in_memory = self.manifest.table
        with self._file(TABLE) if in_memory is None else io.BytesIO(in_memory) as table:
            read_page = functools.cache(functools.partial(self._read_page, table))
            for kind, name, target in wanted:
                for stored in self._find(kind, name, target[0], read_page):
                    by_rank[stored.rank][kind, name, stored].append(target)
                progress()
        for rank, slices in by_rank.items():
            with self._file(rank_file_name(rank)) as opened:
                if rank not in self._headers:
                    self._headers[rank] = Header(opened)
                file = RankFile(opened, self._headers[rank])
                for key, targets in slices.items():
                    for band, found in self._bands(file, key, targets):
                        for box, values in targets:
                            if values is not None and (common := box.overlap(band)).volume:
                                values[common.within(box)] = found[common.within(band)]
                    progress()

    def _file(self, name: str) -> contextlib.AbstractContextManager[io.BufferedReader]:
        if name not in self._open:
            file = open_part(self.path / name)
            if len(self._open) >= self._most_open:
                return file
            self._open[name] = file
        return contextlib.nullcontext(self._open[name])

    def _find(
        self, kind: str, name: str, box: Box, read_page: Callable[[Page], bytes]
    ) -> list[Slice]:
        """The slices that make up a box."""
        tensor = self.manifest.tensors[name]
        if kind not in tensor.kinds:
            raise UserError(
                f"{self.path} has no {kind} for {name}. Give any --param-groups that it was "
                "trained with. Otherwise add --no-load-optim."
            )
        pages = (read_page(page) for page in tensor.kinds[kind] if page.may_overlap(box))
        slices = [stored for page in pages for stored in slices_in(page, box)]
        covered = sum(box.overlap(stored.box).volume for stored in slices)
        if covered != box.overlap(Box.whole(tensor.shape)).volume:
            raise Damaged(self.path / MANIFEST, f"its slices do not cover the {kind} of {name}")
        return slices

    def _read_page(self, table: io.BufferedIOBase, page: Page) -> bytes:
        table.seek(page.position)
        if zlib.crc32(content := table.read(page.size)) != page.crc32:
            raise Damaged(self.path / TABLE, "a page does not match its checksum")
        return content

    def _bands(
        self, file: RankFile, key: _Key, targets: list[_Target]
    ) -> Iterator[tuple[Box, Tensor]]:
        """All of a slice the first time, to check it. Later, only the bands that are wanted."""
        if key not in self._checked:
            yield from file.checked(*key)
            if all(box.overlap(key[2].box) != key[2].box for box, _ in targets):
                self._checked.add(key)  # Its rest may be wanted next. To note all would take GBs.
            return
        for band in key[2].box.bands():
            if any(box.overlap(band).volume for box, _ in targets):
                yield band, file.rows(*key, band)
