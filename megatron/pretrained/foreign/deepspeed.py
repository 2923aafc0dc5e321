"""Megatron-DeepSpeed's checkpoints: a file for each layer and TP rank, and ZeRO's flat partitions.

DeepSpeed's pipeline numbers all its layers, the casts between them too. Without that pipeline, the
model is in the `mp_rank` files as in Megatron-LM. A universal checkpoint has a folder a weight.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

from megatron.config.errors import UserError
from megatron.config.model import ModelConfig
from megatron.optim.rules import WEIGHT
from megatron.pretrained.foreign.format import MASTER, MOMENTS, Format, counters_in
from megatron.pretrained.foreign.lazy import Lazy, averaged, deferred, joined, run_of
from megatron.pretrained.foreign.names import HEAD, WORDS, block_of, our_name, shard_dim
from megatron.pretrained.foreign.pickles import TorchFile, fields_of, leaves

_MODEL_STATES = "mp_rank_{:02d}_model_states.pt"
_LAYER = "layer_{:02d}-model_{:02d}-model_states.pt"
_PARTITION = "zero_pp_rank_{}_mp_rank_{:02d}_optim_states.pt"

#: Gives a run of a weight's elements, for a kind of state.
Fragment = Callable[[str], Lazy]


class PipeLayers:
    """The numbers of DeepSpeed's layers. BigScience's fork has a transpose round the blocks."""

    def __init__(self, stored: Iterable[str], blocks: int) -> None:
        numbers = {int(n[1]) for each in stored if (n := re.match(r"(?:layer_)?(\d+)", each))}
        gap = blocks + 4 in numbers or not numbers & {2, blocks + 3}
        self._blocks = range(2 + gap, 2 + gap + blocks)
        self._norm = self._blocks.stop + gap

    def number(self, name: str) -> int:
        """The layer that holds one of our weights."""
        if (block := block_of(name)) is not None:
            return self._blocks[block]
        return 1 if name.startswith("embedding.") else self._norm + (name == HEAD)

    def plain_name(self, theirs: str) -> str:
        """A name that starts with its layer's number, as it would be without the pipeline."""
        number, _, rest = theirs.partition(".")
        if not number.isdecimal():
            return theirs
        if int(number) in self._blocks:
            return f"layers.{self._blocks.index(int(number))}.{rest}"
        return f"final_norm.{rest}" if int(number) == self._norm else rest


class DeepSpeed(Format):
    """A checkpoint as DeepSpeed's engine saves it, under ZeRO-1, ZeRO-2 or the bf16 optimizer."""

    title = "Megatron-DeepSpeed"

    def __init__(self, path: Path, header: Mapping[str, Any], model: ModelConfig) -> None:
        super().__init__(path, header, model)
        files = [each.name for each in path.iterdir()]
        self._layers = PipeLayers(files, model.num_layers)
        self._prefix = "bf16_" * any(name.startswith("bf16_zero_") for name in files)
        self._has_partitions = any("zero_pp_rank_" in name for name in files)
        self._weights, self._fragments = cache(self._read_weights), cache(self._read_fragments)

    @classmethod
    def read_header(cls, path: Path) -> Mapping[str, Any]:
        if any(path.glob("zero_pp_rank_*_model_states.pt")):
            raise UserError(
                f"{path} was saved under ZeRO-3, whose files we do not read. Make a universal "
                "checkpoint of it with DeepSpeed's ds_to_universal.py."
            )
        return TorchFile(path / _MODEL_STATES.format(0)).content

    def table_rows(self) -> int:
        return self._weight(WORDS, 0).shape[0] * self.tp

    def tensor(self, kind: str, name: str) -> Lazy:
        find = partial(self._weight, name) if kind == WEIGHT else partial(self._state, kind, name)
        if shard_dim(name) is None:
            return averaged(self.shards(kind, name, find))
        return self.joined_shards(kind, name, find)

    def counters(self) -> dict[str, float] | None:
        if self._has_partitions:
            file = self._partition(0, 0)
            return counters_in(file, file.content["optimizer_state_dict"])
        if self.header.get("optimizer") and not self.args.get("bf16"):
            raise self.cannot_place("at ZeRO stage 0, DeepSpeed stores it without names")
        return None

    def _weight(self, name: str, tp: int) -> Lazy:
        is_pipeline = not self.header.get("module")
        file, weights = self._weights(self._layers.number(name) if is_pipeline else None, tp)
        self.require(name, weights, file.path)
        return file.lazy(weights[name])

    def _read_weights(self, layer: int | None, tp: int) -> tuple[TorchFile, dict[str, Any]]:
        if layer is None:
            file = TorchFile(self.path / _MODEL_STATES.format(tp))
            stored = leaves(file.content["module"])
        else:
            file = TorchFile(self.path / _LAYER.format(layer, tp))
            stored = {self._layers.plain_name(f"{layer}.{k}"): v for k, v in file.content.items()}
        return file, self.by_our_names(file.path, stored.items())

    def _state(self, kind: str, name: str, tp: int) -> Lazy:
        """From the stage that has the weight. A tied one's copy on the last stage may be stale."""
        stages, block = self.args.get("pipeline_model_parallel_size", 1), block_of(name)
        depth = name.startswith("head.") if block is None else block / self.model.num_layers
        # Which stage has a block is not stored, so the likeliest is tried first.
        for stage in sorted(range(stages), key=lambda each: abs(each + 0.49 - depth * stages)):
            if fragments := self._fragments(stage * self.tp + tp).get(name):
                label, shape = self.label(kind, name), self.shard_shape(name)
                flat = partial(joined, label, [fragment(kind) for fragment in fragments])
                return run_of(deferred(label, (math.prod(shape),), flat), 0, shape)
        raise self.cannot_place(f"no partition has {name}")

    def _partition(self, dp: int, rank: int) -> TorchFile:
        return TorchFile(self.path / (self._prefix + _PARTITION.format(dp, rank)))

    def _read_fragments(self, rank: int) -> dict[str | None, list[Fragment]]:
        """The parts of a model-parallel rank's weights, in the order of its DP ranks."""
        first = self._partition(0, rank)
        count = first.content["optimizer_state_dict"]["partition_count"]
        others = range(1, max(count) if isinstance(count, list) else count)
        files = [first, *(self._partition(dp, rank) for dp in others)]
        fragments: dict[str | None, list[Fragment]] = defaultdict(list)
        for theirs, *place in self._places(files, rank):
            fragments[our_name(self._layers.plain_name(theirs))].append(partial(_fragment, *place))
        return fragments

    def _places(self, files: list[TorchFile], rank: int) -> Iterable[tuple[Any, ...]]:
        """Each fragment's name, the files and the group of its flat tensor, its start and size."""
        if "param_slice_mappings" in files[0].content["optimizer_state_dict"]:
            for file in files:
                mappings = file.content["optimizer_state_dict"]["param_slice_mappings"]
                for group, mapping in enumerate(mappings):
                    for name, address in mapping.items():
                        address = fields_of(address)
                        yield name, [file], group, address["start"], address["numel"]
            return
        groups = files[0].content.get("param_shapes") or TorchFile(
            self.path / _MODEL_STATES.format(rank)
        ).content.get("param_shapes")
        if not isinstance(groups, list):
            raise self.cannot_place("it has neither the names nor the groups of its weights")
        for group, shapes in enumerate(groups):
            start = 0
            for name, shape in shapes.items():
                yield name, files, group, start, math.prod(shape)
                start += math.prod(shape)


def _fragment(files: list[TorchFile], group: int, start: int, size: int, kind: str) -> Lazy:
    parts = []
    for file in files:
        state = file.content["optimizer_state_dict"]
        moments = state["base_optimizer_state"]  # An elastic checkpoint has a list of the groups.
        moments = moments["state"] if isinstance(moments, dict) else moments
        masters = state["single_partition_of_fp32_groups"]
        parts.append(file.lazy(masters[group] if kind == MASTER else moments[group][kind]))
    return run_of(joined(f"group {group} of {files[0].path}", parts), start, (size,))


class Universal(Format):
    """A universal checkpoint, in which DeepSpeed's converter has joined each weight's shards."""

    title = "Megatron-DeepSpeed (universal)"

    @classmethod
    def read_header(cls, path: Path) -> Mapping[str, Any]:
        return TorchFile(path / _MODEL_STATES.format(0)).content

    def table_rows(self) -> int:
        return self._file(MASTER, WORDS).content["param"].shape[0]

    def glu_shards(self, name: str) -> int:
        return 1 if self._file(MASTER, name).content.get("param_n_sub_params") == 2 else self.tp

    def tensor(self, kind: str, name: str) -> Lazy:
        def find() -> Lazy:
            file = self._file(kind, name)
            return file.lazy(file.content["param"])

        return deferred(self.label(kind, name), self.shapes[name], find)

    def counters(self) -> dict[str, float] | None:
        folder, found = self._folders[WORDS], {}
        if not (folder / f"{MOMENTS[0]}.pt").exists():
            return None
        if (path := self.path / "zero" / "optimizer_state.pt").exists():
            found = counters_in(file := TorchFile(path), file.content)
        if (path := folder / "step.pt").exists():
            found["step"] = (file := TorchFile(path)).number(file.content)
        return found

    @cached_property
    def _folders(self) -> dict[str, Path]:
        folders = [each for each in (self.path / "zero").iterdir() if each.is_dir()]
        layers = PipeLayers((each.name for each in folders), self.model.num_layers)
        return self.by_our_names(self.path, ((layers.plain_name(f.name), f) for f in folders))

    def _file(self, kind: str, name: str) -> TorchFile:
        self.require(name, self._folders, self.path / "zero")
        return TorchFile(self._folders[name] / f"{kind if kind in MOMENTS else 'fp32'}.pt")
