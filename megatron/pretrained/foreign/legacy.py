"""Megatron-LM's `--ckpt-format torch`: a file for each TP and PP rank, with its optimizer."""

import itertools
from collections.abc import Mapping
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

from megatron.config.model import ModelConfig
from megatron.optim.rules import WEIGHT
from megatron.pretrained.foreign.format import MASTER, MOMENTS, Format, counters_in
from megatron.pretrained.foreign.lazy import Lazy, run_of
from megatron.pretrained.foreign.names import WORDS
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
        self._has_stages = any(path.glob("mp_rank_*_*"))
        self._chunks = sum(f"model{number}" in header for number in range(len(header))) or 1
        self._stages = Stages(self.args, model.num_layers, self.pp, self._chunks)
        self._file, self._weights = cache(self._open), cache(self._name)
        self._state = cache(self._place)

    @classmethod
    def read_header(cls, path: Path) -> Mapping[str, Any]:
        first = "mp_rank_00_000" if any(path.glob("mp_rank_*_*")) else "mp_rank_00"
        return TorchFile(path / first / _MAIN).content

    @cached_property
    def tp(self) -> int:
        return super().tp if self.args else len([*self.path.glob("mp_rank_*")])

    def table_rows(self) -> int:
        self.require(WORDS, first := self._weights(0, 0)[0], self._file(0, 0).path)
        return first[WORDS].shape[0] * self.tp

    def tensor(self, kind: str, name: str) -> Lazy:
        return self.joined_shards(kind, name, partial(self._shard, kind, name))

    def counters(self) -> dict[str, float] | None:
        file = self._file(0, 0)
        return counters_in(file, state) if (state := file.content.get("optimizer")) else None

    def _shard(self, kind: str, name: str, tp: int) -> Lazy:
        pp, chunk = self._stages.home(name)
        self.require(name, weights := self._weights(pp, tp)[chunk], self._file(pp, tp).path)
        return weights[name] if kind == WEIGHT else self._state(pp, tp)[name][kind]

    def _open(self, pp: int, tp: int) -> TorchFile:
        return TorchFile(
            self.path / (f"mp_rank_{tp:02d}" + f"_{pp:03d}" * self._has_stages) / _MAIN
        )

    def _name(self, pp: int, tp: int) -> list[dict[str, Lazy]]:
        """A rank's weights for each of its chunks. Each chunk counts its blocks from 0."""
        file, chunks = self._file(pp, tp), []
        for chunk in range(self._chunks):
            stored = leaves(file.content["model" if "model" in file.content else f"model{chunk}"])
            named = self.by_our_names(
                file.path, stored.items(), self._stages.blocks[pp, chunk].start
            )
            self._stages.require_blocks((pp, chunk), named, file.path)
            chunks.append({name: file.lazy(tensor) for name, tensor in named.items()})
        return chunks

    def _place(self, pp: int, tp: int) -> State:
        file, chunks = self._file(pp, tp), self._weights(pp, tp)
        outer = file.content["optimizer"]
        if "state" in (inner := outer.get("optimizer", outer)):
            weights = {name: weight for chunk in chunks for name, weight in chunk.items()}
            return self._by_index(file, inner, outer.get("fp32_from_fp16_params"), weights)
        file = TorchFile(file.path.with_name(_DISTRIBUTED))
        state: State = {}
        for number, weights in enumerate(chunks):
            state |= self._in_buffer(flat_state(file, file.content, number), weights)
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
