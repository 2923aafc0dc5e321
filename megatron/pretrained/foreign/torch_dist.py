"""Megatron-Core's `--ckpt-format torch_dist`: chunks of whole tensors, and an index of them.

The blocks' weights are stacked, so one key holds a weight of all layers, unless those differ. So
are a block's experts. The optimizer's state has keys like the weights', or lies in flat buckets.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from functools import cache, cached_property, partial
from itertools import islice, product
from pathlib import Path
from typing import Any, NamedTuple

from megatron.config.errors import UserError
from megatron.config.model import ModelConfig
from megatron.optim.rules import WEIGHT
from megatron.parallel.boxes import Box, Shape
from megatron.pretrained.foreign.buckets import OF_RANK, SECOND, Buckets
from megatron.pretrained.foreign.format import MASTER, MOMENTS, Format, counters_in
from megatron.pretrained.foreign.lazy import Lazy, deferred, run_of, selected, tiled
from megatron.pretrained.foreign.names import LATENT, WORDS
from megatron.pretrained.foreign.pickles import TorchFile, fields_of, read_pickle

_COMMON, _COMMON_OBJECT = "common.pt", "common_state"
_STACKED_EXPERTS = ".experts.experts."
_THEIR_KINDS = {MASTER: ("fp32_param", "param")} | {kind: (kind,) for kind in MOMENTS}


#: A chunk's box, file and bytes.
_Chunk = tuple[Box, Path, range]


class _Entry(NamedTuple):
    """A key of the index. An object has no shape, and one chunk."""

    shape: Shape | None
    chunks: list[_Chunk]


class TorchDist(Format):
    """Megatron-Core's distributed checkpoint."""

    title = "Megatron-Core"

    def __init__(self, path: Path, header: Mapping[str, Any], model: ModelConfig) -> None:
        super().__init__(path, header, model)
        self._index = _read_index(path)
        self._tensor, self._chunks_by_index = cache(self._join), cache(self._sort_chunks)
        self._keys = self._weight_keys()
        self._buckets = Buckets(
            self, self._index, self._tensor, lambda key: _object(self._index[key])
        )

    @classmethod
    def read_header(cls, path: Path) -> Mapping[str, Any]:
        if (path / _COMMON).exists():
            return TorchFile(path / _COMMON).content
        if entry := _read_index(path).get(_COMMON_OBJECT):
            return _object(entry).content[0]
        raise UserError(
            f"{path} has no {_COMMON}. Restore it. If this is torch_dcp, fsdp_dtensor or another "
            "trainer's checkpoint, we cannot read it: save it with --ckpt-format torch_dist."
        )

    @cached_property
    def tp(self) -> int:
        return self._shards_along("blocks.0.attention.output.weight", -1)

    @cached_property
    def splits_latents(self) -> bool:
        return self._shards_along(LATENT, -2) > 1

    @property
    def qkv_version(self) -> float:
        return 3

    def glu_shards(self, name: str) -> int:
        return 1

    def table_rows(self) -> int:
        return self._tensor(self._key(WORDS)[0]).shape[0]

    def tensor(self, kind: str, name: str) -> Lazy:
        key, index = self._key(name)
        if kind != WEIGHT and self._buckets:
            return self._buckets.tensor(kind, name)
        keys = [f"optimizer.state.{each}.{key}" for each in _THEIR_KINDS.get(kind, ())]
        key = next((each for each in keys if each in self._index), key)
        if kind in MOMENTS and key not in keys:
            raise self.cannot_place(f"there is no {kind} of {name}")
        stored, shape = self._tensor(key, index), self.shape(name)
        if len(stored.shape) == len(shape) + 1:
            stored = self._from_flat_shards(self.label(kind, name), stored, shape)
        return deferred(self.label(kind, name), shape, lambda: stored)

    def counters(self) -> dict[str, float] | None:
        if not any(key.startswith("optimizer.") for key in self._index):
            return None
        names = _COMMON_OBJECT, *(f"{OF_RANK.format(0)}.{n}" for n in ("optimizer", "grad_scaler"))
        files = [_object(self._index[name]) for name in names if name in self._index]
        files += [TorchFile(self.path / _COMMON)] if (self.path / _COMMON).exists() else []
        found: dict[str, float] = {}
        for file in files:
            state = file.content[0] if isinstance(file.content, list) else file.content
            found |= counters_in(file, state.get("optimizer", state))
        return found

    def _weight_keys(self) -> dict[str, tuple[str, Shape]]:
        """Each weight's key, and its index in that tensor."""
        stored: list[tuple[str, tuple[str, Shape]]] = []
        for key, entry in self._index.items():
            if entry.shape is None or key.removeprefix(SECOND).startswith("optimizer."):
                continue
            # One more than the model has is enough to be refused.
            pattern, most = key.replace("{", "{{").replace("}", "}}"), []
            if re.search(r"\.layers\.\D", key):
                pattern = pattern.replace(".layers.", ".layers.{}.", 1)
                most.append(self.model.num_layers + 1)
            if _STACKED_EXPERTS in key:
                pattern = pattern.replace(_STACKED_EXPERTS, ".experts.local_experts.{}.", 1)
                most.append(self.model.experts + 1)
            indexes = product(*map(range, map(min, entry.shape, most)))
            stored += [(pattern.format(*index), (key, index)) for index in indexes]
        return self.by_our_names(self.path, stored)

    def _key(self, name: str) -> tuple[str, Shape]:
        self.require(name, self._keys, self.path)
        return self._keys[name]

    def _shards_along(self, name: str, dim: int) -> int:
        return len({box.offset[dim] for box, _, _ in self._index[self._key(name)[0]].chunks})

    def _sort_chunks(self, key: str, depth: int) -> dict[Shape, list[_Chunk]]:
        """A key's chunks by layer and expert, since a read must not search thousands of them."""
        chunks = defaultdict(list)
        for chunk in self._index[key].chunks:
            spans = (range(start, start + size) for start, size in zip(*chunk[0], strict=True))
            for index in product(*islice(spans, depth)):
                chunks[index].append(chunk)
        return chunks

    def _join(self, key: str, index: Shape = ()) -> Lazy:
        """The tensor of a key, at an index into its first dimensions."""
        shape, chunks = self._index[key].shape, self._chunks_by_index(key, len(index))[index]
        assert shape is not None
        tiles = (
            (
                box.offset,
                deferred(f"a chunk of {file}", box.shape, partial(_chunk, box, file, span)),
            )
            for box, file, span in chunks
        )
        return selected(tiled(f"{key} in {self.path}", shape, tiles), index)

    @staticmethod
    def _from_flat_shards(label: str, grid: Lazy, shape: Shape) -> Lazy:
        """`fully_sharded_model_space` stores a grid of shards, and flattens each."""
        counts = grid.shape[:-1]
        local = tuple(size // count for size, count in zip(shape, counts, strict=True))
        tiles = (
            (tuple(map(int.__mul__, cell, local)), run_of(selected(grid, cell), 0, local))
            for cell in product(*map(range, counts))
        )
        return tiled(label, shape, tiles)


def _chunk(box: Box, path: Path, span: range) -> Lazy:
    file = TorchFile(path, span)
    return file.lazy(file.content.view(box.shape))


def _object(entry: _Entry) -> TorchFile:
    _, path, span = entry.chunks[0]
    return TorchFile(path, span)


def _read_index(path: Path) -> dict[str, _Entry]:
    """The keys of `.metadata`, without an object's shard.

    A chained optimizer's number stays only where it tells the experts' buckets from the others.
    """
    if not (path / ".metadata").exists() and any(path.glob("*/.zarray")):
        raise UserError(
            f"{path} is in the zarr format. Save it again with --ckpt-format torch_dist."
        )
    metadata, places = fields_of(read_pickle(path / ".metadata")), {}
    for item, storage in metadata["storage_data"].items():
        item, storage = fields_of(item), fields_of(storage)
        span = range(storage["offset"], storage["offset"] + storage["length"])
        places[item["fqn"], item.get("offset")] = path / Path(storage["relative_path"]).name, span
    index = {}
    for key, entry in metadata["state_dict_metadata"].items():
        name, entry = re.sub(r"/shard_.*", "", key), fields_of(entry)
        if not name.startswith(SECOND + OF_RANK.format("")):
            name = re.sub(r"^chained_\d+\.", "", name)
        if "size" not in entry:
            index[name] = _Entry(None, [(Box((), ()), *places[key, None])])
            continue
        boxes = (Box(each["offsets"], each["sizes"]) for each in map(fields_of, entry["chunks"]))
        index[name] = _Entry(entry["size"], [(box, *places[key, box.offset]) for box in boxes])
    return index
