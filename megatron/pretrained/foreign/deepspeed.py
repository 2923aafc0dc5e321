"""Megatron-DeepSpeed's checkpoints: a file for each layer and TP rank, beside the optimizer's.

DeepSpeed's pipeline numbers all its layers, the casts between them too. Without that pipeline, the
model is in the `mp_rank` files as in Megatron-LM. A universal checkpoint has a folder a weight.
"""

import re
from collections.abc import Iterable, Mapping
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

from megatron.config.errors import UserError
from megatron.config.model import ModelConfig
from megatron.optim.rules import WEIGHT
from megatron.pretrained.foreign.format import MASTER, MOMENTS, Format, counters_in
from megatron.pretrained.foreign.lazy import Lazy, averaged, deferred
from megatron.pretrained.foreign.names import HEAD, WORDS, block_of, our_name, shard_dim
from megatron.pretrained.foreign.pickles import TorchFile, leaves
from megatron.pretrained.foreign.zero import Partitioned, Unpartitioned, model_states

_LAYER = "layer_{:02d}-model_{:02d}-model_states.pt"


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
    """A checkpoint as DeepSpeed's engine saves it, at any ZeRO stage but 3."""

    title = "Megatron-DeepSpeed"

    def __init__(self, path: Path, header: Mapping[str, Any], model: ModelConfig) -> None:
        super().__init__(path, header, model)
        self._layers = PipeLayers((each.name for each in path.iterdir()), model.num_layers)
        self._weights = cache(self._read_weights)

    @classmethod
    def read_header(cls, path: Path) -> Mapping[str, Any]:
        return _read_header(path)

    def table_rows(self) -> int:
        return self._weight(WORDS, 0).shape[0] * self.tp

    def tensor(self, kind: str, name: str) -> Lazy:
        find = partial(self._weight, name)
        if kind != WEIGHT and self._optimizer:
            find = partial(self._optimizer.shard, kind, name)
        if shard_dim(name) is None:
            return averaged(self.shards(kind, name, find))
        return self.joined_shards(kind, name, find)

    def counters(self) -> dict[str, float] | None:
        return self._optimizer.counters() if self._optimizer else None

    @cached_property
    def _optimizer(self) -> Partitioned | Unpartitioned | None:
        if any(self.path.glob("*zero_pp_rank_*")):
            return Partitioned(self, lambda theirs: our_name(self._layers.plain_name(theirs)))
        # The bf16 optimizer leaves its first partition here too.
        state = self.header.get("optimizer")
        is_whole = state and "base_optimizer_state" not in state
        return Unpartitioned(self, self._weight) if is_whole else None

    def _weight(self, name: str, tp: int) -> Lazy:
        is_pipeline = not self.header.get("module")
        file, weights = self._weights(self._layers.number(name) if is_pipeline else None, tp)
        self.require(name, weights, file.path)
        return file.lazy(weights[name])

    def _read_weights(self, layer: int | None, tp: int) -> tuple[TorchFile, dict[str, Any]]:
        if layer is None:
            file = model_states(self.path, tp)
            stored = leaves(file.content["module"])
        else:
            file = TorchFile(self.path / _LAYER.format(layer, tp))
            stored = {self._layers.plain_name(f"{layer}.{k}"): v for k, v in file.content.items()}
        return file, self.by_our_names(file.path, stored.items())


class Universal(Format):
    """A universal checkpoint, in which DeepSpeed's converter has joined each weight's shards."""

    title = "Megatron-DeepSpeed (universal)"

    @classmethod
    def read_header(cls, path: Path) -> Mapping[str, Any]:
        return _read_header(path)

    def table_rows(self) -> int:
        return self._file(MASTER, WORDS).content["param"].shape[0]

    def glu_shards(self, name: str) -> int:
        stored = self._file(MASTER, name).content
        return (
            1 if stored.get("param_n_sub_params") == 2 or "sub_param_shape" in stored else self.tp
        )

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


def _read_header(path: Path) -> Mapping[str, Any]:
    if any(path.glob("zero_pp_rank_*_model_states.pt")):
        raise UserError(
            f"{path} comes from ZeRO-3, whose checkpoints we cannot read. Use one of a lower stage."
        )
    return model_states(path, 0).content
