"""Megatron-LM's `--ckpt-format torch`: a file for each TP, PP and EP rank, with its optimizer."""

import itertools
import math
from collections.abc import Mapping
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

from megatron.config.model import ModelConfig
from megatron.optim.rules import WEIGHT
from megatron.pretrained.foreign.format import MASTER, MOMENTS, Format, counters_in
from megatron.pretrained.foreign.lazy import Lazy, flattened, run_of, transposed
from megatron.pretrained.foreign.names import LATENT, WORDS, is_buffer, is_of_experts, split_expert
from megatron.pretrained.foreign.pickles import TorchFile, leaves
from megatron.pretrained.foreign.placing import buffer_starts, group_orders, joined_buckets
from megatron.pretrained.foreign.stages import Stages

_MAIN, _DISTRIBUTED = "model_optim_rng.pt", "distrib_optim.pt"

#: By name, and then by kind of state.
State = dict[str, dict[str, Lazy]]


class Legacy(Format):
    """The format of Megatron-LM before `torch_dist`, and of its forks without DeepSpeed."""

    title = "Megatron-LM"

    def __init__(self, path: Path, header: Mapping[str, Any], model: ModelConfig) -> None:
        super().__init__(path, header, model)
        self._has_stages = _first_folder(path).name.count("_") - (self.ep > 1) > 2
        self._chunks = sum(f"model{number}" in header for number in range(len(header))) or 1
        self._stages = Stages(self.args, model.num_layers, self.pp, self._chunks)
        self._file, self._weights = cache(self._open), cache(self._name)
        self._state = cache(self._place)

    @classmethod
    def read_header(cls, path: Path) -> Mapping[str, Any]:
        return TorchFile(_first_folder(path) / _MAIN).content

    @cached_property
    def tp(self) -> int:
        return super().tp if self.args else len([*self.path.glob("mp_rank_*")])

    @cached_property
    def splits_latents(self) -> bool:
        return self._shard(WEIGHT, LATENT, 0).shape != self.shape(LATENT)

    def table_rows(self) -> int:
        self.require(WORDS, first := self._weights(0, 0)[0], self._file(0, 0).path)
        return first[WORDS].shape[0] * self.tp

    def tensor(self, kind: str, name: str) -> Lazy:
        return self.joined_shards(kind, name, partial(self._shard, kind, name))

    def counters(self) -> dict[str, float] | None:
        file = self._file(0, 0)
        return counters_in(file, state) if (state := file.content.get("optimizer")) else None

    def _shard(self, kind: str, name: str, rank: int) -> Lazy:
        (pp, chunk), (stack, expert) = self._stages.home(name), split_expert(name)
        weights = self._weights(pp, rank)[chunk]
        stored = stack if stack in weights else name
        self.require(stored, weights, self._file(pp, rank).path)
        if kind == WEIGHT:
            tensor = weights[stored]
        else:
            tensor = self._state(pp, rank, expert is not None)[stored][kind]
        if stored == name:
            return tensor
        # The old `GroupedMLP` has a rank's experts end to end in one matrix, each transposed.
        shape = self.shard_shape(name)[::-1]
        start = self.experts_of(rank).index(expert or 0) * math.prod(shape)
        return transposed(run_of(flattened(tensor), start, shape))

    def _open(self, pp: int, rank: int) -> TorchFile:
        name = f"mp_rank_{rank % self.tp:02d}" + f"_{pp:03d}" * self._has_stages
        name += f"_{rank // self.etp % self.ep:03d}" * (self.ep > 1)
        return TorchFile(self.path / name / _MAIN)

    def _name(self, pp: int, rank: int) -> list[dict[str, Lazy]]:
        """A rank's weights for each of its chunks. Each chunk counts its blocks from 0."""
        file, chunks = self._file(pp, rank), []
        for chunk in range(self._chunks):
            stored = leaves(file.content["model" if "model" in file.content else f"model{chunk}"])
            first = self._stages.blocks[pp, chunk].start
            named = self.by_our_names(file.path, stored.items(), first, rank)
            self._stages.require_blocks((pp, chunk), named, file.path)
            chunks.append({name: file.lazy(tensor) for name, tensor in named.items()})
        return chunks

    def _place(self, pp: int, rank: int, of_experts: bool) -> State:
        """Under EP the experts have an optimizer of their own, which is the second of a list."""
        file = self._file(pp, rank)
        is_chained = isinstance(outer := file.content["optimizer"], list)
        chunks = [
            {
                name: weight
                for name, weight in chunk.items()
                if not is_buffer(name) and (not is_chained or is_of_experts(name) == of_experts)
            }
            for chunk in self._weights(pp, rank)
        ]
        outer = outer[of_experts] if is_chained else outer
        if "state" in (inner := outer.get("optimizer", outer)):
            weights = {name: weight for chunk in chunks for name, weight in chunk.items()}
            return self._by_index(file, inner, outer.get("fp32_from_fp16_params"), weights)
        file = TorchFile(file.path.with_name(_DISTRIBUTED))
        buffers = file.content[of_experts] if is_chained else file.content
        state: State = {}
        for number, weights in enumerate(filter(None, chunks)):
            state |= self._in_buffer(flat_state(file, buffers, number), weights)
        return state

    def _by_index(
        self, file: TorchFile, optimizer: Any, masters: Any, weights: dict[str, Lazy]
    ) -> State:
        """torch's own state dictionary, beside the masters of a 16-bit run."""
        numbers = (number for group in optimizer["param_groups"] for number in group["params"])
        moments = [optimizer["state"].get(number, {}) for number in numbers]
        found = [tuple(each[MOMENTS[0]].shape) if each else None for each in moments]
        shapes = {name: weight.shape for name, weight in weights.items()}
        order = next((o for o in group_orders(shapes) if [*map(shapes.get, o)] == found), None)
        if order is None:
            raise self.cannot_place(f"the moments in {file.path} do not have the weights' shapes")
        wide = map(file.lazy, itertools.chain(*masters)) if masters else map(weights.get, order)
        return {
            name: {MASTER: master} | {kind: file.lazy(each[kind]) for kind in MOMENTS}
            for name, master, each in zip(order, wide, moments, strict=True)
            if master
        }

    def _in_buffer(self, flat: dict[str, Lazy], weights: dict[str, Lazy]) -> State:
        if (starts := buffer_starts(flat[MASTER], [*weights.items()])) is None:
            raise self.cannot_place(f"the buckets in {_DISTRIBUTED} do not fit the weights")
        return {
            name: {kind: run_of(each, start, weights[name].shape) for kind, each in flat.items()}
            for name, start in starts.items()
        }


def flat_state(file: TorchFile, state: Mapping[Any, Any], chunk: int) -> dict[str, Lazy]:
    """A chunk's buffer of the distributed optimizer, gathered from all DP ranks, by kind."""
    (buffer,), flat = state[chunk].values(), {}
    sizes = state.get("per_bucket_numel_unpadded")
    for kind in MASTER, *MOMENTS:
        if isinstance(stored := buffer["param" if kind == MASTER else kind], list):
            buckets = [*map(file.lazy, stored)]
            flat[kind] = joined_buckets(str(file.path), buckets, sizes and sizes[chunk])
        else:
            flat[kind] = file.lazy(stored)
    return flat


def _first_folder(path: Path) -> Path:
    """Its name has a number for TP, and one for each of PP and EP that is above 1."""
    numbers = next((count for count in (2, 1) if any(path.glob("mp_rank_*" + "_*" * count))), 0)
    return path / ("mp_rank_00" + "_000" * numbers)
