"""Megatron-Core's `--ckpt-format torch_dist`: chunks of whole tensors, and an index of them.

The blocks' weights are stacked, so one key holds a weight of all layers. The optimizer's state has
keys like the weights', or lies in flat buckets for each TP and PP rank.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from functools import cache, cached_property, partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from megatron.config.errors import UserError
from megatron.config.model import ModelConfig
from megatron.optim.rules import WEIGHT
from megatron.parallel.boxes import Box, Shape
from megatron.pretrained.foreign.format import MASTER, MOMENTS, Format, counters_in
from megatron.pretrained.foreign.lazy import Lazy, deferred, joined, run_of, selected, tiled
from megatron.pretrained.foreign.legacy import flat_state
from megatron.pretrained.foreign.names import HEAD, WORDS, shard_dim
from megatron.pretrained.foreign.pickles import TorchFile, fields_of, read_pickle
from megatron.pretrained.foreign.placing import buffer_starts, joined_buckets, misfit_at
from megatron.pretrained.foreign.stages import Stages

_COMMON, _COMMON_OBJECT = "common.pt", "common_state"
_OF_RANK = "optimizer.distributed.dp_group_idx_{}"
_BUCKET = re.compile(r"(.*)\.gbuf_idx_(\d+)\.dtype_.*\.bucket_idx_(\d+)\.(\w+)")
_THEIR_KINDS = {MASTER: ("fp32_param", "param")} | {kind: (kind,) for kind in MOMENTS}


class _Entry(NamedTuple):
    """A key of the index. An object has no shape, and one chunk."""

    shape: Shape | None
    #: Each chunk's box, file and bytes.
    chunks: list[tuple[Box, Path, range]]


class TorchDist(Format):
    """Megatron-Core's distributed checkpoint."""

    title = "Megatron-Core"

    def __init__(self, path: Path, header: Mapping[str, Any], model: ModelConfig) -> None:
        super().__init__(path, header, model)
        self._index = _read_index(path)
        self._tensor, self._placed = cache(self._join), cache(self._place)
        self._keys = self._weight_keys()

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
        chunks = self._index[self._key("blocks.0.mlp.down.weight")[0]].chunks
        return len({box.offset[-1] for box, _, _ in chunks})

    @property
    def qkv_version(self) -> float:
        return 3

    def glu_shards(self, name: str) -> int:
        return 1

    def table_rows(self) -> int:
        return self._tensor(self._key(WORDS)[0]).shape[0]

    def tensor(self, kind: str, name: str) -> Lazy:
        key, layer = self._key(name)
        if kind != WEIGHT and self._buckets:
            return self._from_buckets(kind, name)
        keys = [f"optimizer.state.{each}.{key}" for each in _THEIR_KINDS.get(kind, ())]
        key = next((each for each in keys if each in self._index), key)
        if kind in MOMENTS and key not in keys:
            raise self.cannot_place(f"there is no {kind} of {name}")
        stored, shape = selected(self._tensor(key), layer), self.shapes[name]
        if len(stored.shape) == len(shape) + 1:
            stored = self._from_flat_shards(self.label(kind, name), stored, shape)
        return deferred(self.label(kind, name), shape, lambda: stored)

    def counters(self) -> dict[str, float] | None:
        if not any(key.startswith("optimizer.") for key in self._index):
            return None
        names = _COMMON_OBJECT, *(f"{_OF_RANK.format(0)}.{n}" for n in ("optimizer", "grad_scaler"))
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
            if entry.shape is None or key.startswith("optimizer."):
                continue
            if re.search(r"\.layers\.\D", key):
                layers = range(min(entry.shape[0], self.model.num_layers + 1))
                stored += [(key.replace(".layers.", f".layers.{n}."), (key, (n,))) for n in layers]
            else:
                stored.append((key, (key, ())))
        return self.by_our_names(self.path, stored)

    def _key(self, name: str) -> tuple[str, Shape]:
        self.require(name, self._keys, self.path)
        return self._keys[name]

    def _join(self, key: str) -> Lazy:
        shape, chunks = self._index[key]
        assert shape is not None
        tiles = (
            (
                box.offset,
                deferred(f"a chunk of {file}", box.shape, partial(_chunk, box, file, span)),
            )
            for box, file, span in chunks
        )
        return tiled(f"{key} in {self.path}", shape, tiles)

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

    @cached_property
    def _buckets(self) -> dict[str, dict[int, dict[str, list[str]]]]:
        """The keys of the flat state, if that is the format: by rank, chunk and kind."""
        buckets: dict[str, Any] = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
        matches = filter(None, map(_BUCKET.fullmatch, self._index))
        for match in sorted(matches, key=lambda each: int(each[3])):
            kind = MASTER if match[4] == "param" else match[4]
            buckets[match[1]][int(match[2])][kind].append(match[0])
        gathered = (key for key in self._index if key.endswith(".param_state"))
        return {key.removesuffix(".param_state"): {} for key in gathered} | buckets

    def _buffers_of(self, pp: int, tp: int) -> dict[int, dict[str, Lazy]]:
        """A rank's flat state, by chunk and kind."""
        rank = _OF_RANK.format(pp * self.tp + tp)
        if not self._buckets[rank]:
            file = _object(self._index[f"{rank}.param_state"])
            (state,) = file.content
            return {n: flat_state(file, state, n) for n in state if isinstance(n, int)}
        entry = self._index.get(f"{rank}.per_bucket_numel_unpadded")
        sizes = _object(entry).content[0] if entry else None
        return {
            chunk: {
                kind: joined_buckets(rank, [*map(self._tensor, keys)], sizes and sizes[chunk])
                for kind, keys in kinds.items()
            }
            for chunk, kinds in self._buckets[rank].items()
        }

    @cached_property
    def _stages(self) -> Stages:
        pp, chunks = len(self._buckets) // self.tp, len(self._buffers_of(0, 0))
        return Stages(self.args, self.model.num_layers, pp, chunks)

    def _from_buckets(self, kind: str, name: str) -> Lazy:
        def shard(tp: int) -> Lazy:
            flat, starts = self._placed(*self._stages.home(name), tp)
            return run_of(flat[kind], starts[name], self.shard_shape(name))

        tensor = self.joined_shards(kind, name, shard)
        if not (self.model.gate and ".up." in name):
            return tensor
        # Each rank has its own two halves, where the weights have two for all ranks.
        rows = tensor.shape[0] // self.tp // 2
        halves = (
            _rows(tensor, (2 * tp + half) * rows, rows) for half in (0, 1) for tp in range(self.tp)
        )
        return joined(self.label(kind, name), [*halves])

    def _place(self, pp: int, chunk: int, tp: int) -> tuple[dict[str, Lazy], dict[str, int]]:
        """A chunk's flat state, and where each weight starts in it."""
        flat = self._buffers_of(pp, tp)[chunk]
        for names in self._stages.parameter_orders((pp, chunk), self.shapes):
            weights = [(name, self._their_shard(name, tp)) for name in names]
            if starts := buffer_starts(flat[MASTER], weights):
                witness = next((each for each in weights if ".output.weight" in each[0]), None)
                if witness is None or misfit_at(flat[MASTER], starts[witness[0]], witness[1]) <= 1:
                    return flat, starts
        raise self.cannot_place(
            f"the buckets of stage {pp} do not hold the weights in a known order"
        )

    def _their_shard(self, name: str, tp: int) -> Lazy:
        """A weight as one of their TP ranks held it."""
        name = name if name in self.shapes or name != HEAD else WORDS
        whole, shape, dim = self.tensor(WEIGHT, name), self.shard_shape(name), shard_dim(name)
        if self.model.gate and ".up." in name:
            rows = shape[0] // 2
            return joined(name, [_rows(whole, (h * self.tp + tp) * rows, rows) for h in (0, 1)])
        offset = tuple(tp * size * (each == dim) for each, size in enumerate(shape))
        return _part(whole, Box(offset, shape))


def _part(tensor: Lazy, part: Box) -> Lazy:
    def read(box: Box) -> Any:
        return tensor.read(Box(tuple(map(int.__add__, part.offset, box.offset)), box.shape))

    return Lazy(part.shape, read)


def _rows(tensor: Lazy, first: int, count: int) -> Lazy:
    rest = tensor.shape[1:]
    return _part(tensor, Box((first, *(0 for _ in rest)), (count, *rest)))


def _chunk(box: Box, path: Path, span: range) -> Lazy:
    file = TorchFile(path, span)
    return file.lazy(file.content.view(box.shape))


def _object(entry: _Entry) -> TorchFile:
    _, path, span = entry.chunks[0]
    return TorchFile(path, span)


def _read_index(path: Path) -> dict[str, _Entry]:
    """The keys of `.metadata`, without an object's shard or the number of a chained optimizer."""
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
        name, entry = re.sub(r"^chained_\d+\.|/shard_.*", "", key), fields_of(entry)
        if "size" not in entry:
            index[name] = _Entry(None, [(Box((), ()), *places[key, None])])
            continue
        boxes = (Box(each["offsets"], each["sizes"]) for each in map(fields_of, entry["chunks"]))
        index[name] = _Entry(entry["size"], [(box, *places[key, box.offset]) for box in boxes])
    return index
