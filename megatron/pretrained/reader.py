"""A trained model to start from, to run or to export, wherever it is stored."""

import copy
import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from megatron.checkpoint.choice import Choice
from megatron.checkpoint.folder import check_can_save, checkpoint_path
from megatron.checkpoint.load import Checkpoint
from megatron.checkpoint.manifest import TOKENIZER_FOLDER
from megatron.checkpoint.save import claimed, save_checkpoint
from megatron.config.changes import changed_model_flags, now_in_force
from megatron.config.errors import UserError
from megatron.config.model import ModelConfig
from megatron.config.plural import first_few
from megatron.data.files import JSON, digest
from megatron.data.tokenizer import Tokenizer, load_saved_tokenizer
from megatron.optim.rules import AVERAGE, BUFFER, WEIGHT
from megatron.parallel.boxes import Box, Shape
from megatron.parallel.group import Group
from megatron.parallel.placement import Shard


class Pretrained(ABC):
    """A trained model, whose weights can be read by our names, in any box."""

    #: Where it is, for messages.
    name: str
    model: ModelConfig
    notices: tuple[str, ...] = ()
    #: If it is one of ours.
    checkpoint: Checkpoint | None = None
    #: The Hugging Face family that it descends from, which an export prefers.
    model_type: str | None = None

    @property
    @abstractmethod
    def shapes(self) -> dict[str, Shape]:
        """The shapes of its weights, under our names."""

    @property
    def buffers(self) -> dict[str, Shape]:
        """The shapes of the float32 state that its function depends on, but no gradient trains."""
        model = self.model
        biased = model.expert_layers if model.moe_router_enable_expert_bias else ()
        numbers = (number for number, is_biased in enumerate(biased) if is_biased)
        return {f"blocks.{number}.mlp.router.expert_bias": (model.experts,) for number in numbers}

    @property
    @abstractmethod
    def dtype(self) -> str:
        """The narrowest type that loses nothing: float32, bfloat16 or float16."""

    @abstractmethod
    def tokenizer(self) -> Tokenizer | None: ...

    @abstractmethod
    def read(self, name: str, box: Box) -> Tensor:
        """Part of a weight or a buffer of the plain GPT that `model` describes."""

    def check_fits(self, shapes: Mapping[str, Shape]) -> list[str]:
        """Refuses weights of other shapes, and gives notices of those that only one side has."""
        for name in shapes.keys() & self.shapes.keys():
            if shapes[name] != self.shapes[name]:
                raise UserError(
                    f"{name} is {shapes[name]} in this model, but {self.shapes[name]} in "
                    f"{self.name}. Rename it, or use the model that it was trained with."
                )
        odd = {
            "New, so initialised at random": [
                name for name in shapes if name not in self.shapes and not is_adapter(name)
            ],
            "Not used": [name for name in self.shapes if name not in shapes],
        }
        return [f"{what}: {first_few(names)}" for what, names in odd.items() if names]

    def notices_for(self, model: ModelConfig) -> list[str]:
        """What to tell the user who runs its weights with these flags."""
        changes = changed_model_flags(self.model, model)
        return [*self.notices, f"The weights are those of {self.name}.", *now_in_force(changes)]

    def fill(self, shards: Iterable[tuple[str, Shard]], progress: Callable[[], None]) -> None:
        """Fills the shards of the weights that it has."""
        for kind, shard in shards:
            if kind == WEIGHT and shard.name in self.shapes:
                for band in shard.box.bands():
                    shard.values[band.within(shard.box)] = self._values(shard.name, band)
                progress()

    def _values(self, name: str, box: Box) -> Tensor:
        """Like `read`, for a model that may have layers of its own."""
        return self.read(name, box)

    def save_as_checkpoint(self, folder: Path, run: JSON, tokenizer: Tokenizer) -> Path:
        """Writes it as iteration 0, a few rows at a time."""
        nothing, path = torch.empty(0), checkpoint_path(folder, 0)
        shards = [
            (kind, Shard(name, shape, Box.whole(shape), nothing))
            for kind, shapes in ((WEIGHT, self.shapes), (BUFFER, self.buffers))
            for name, shape in shapes.items()
        ]
        check_can_save(folder)
        with claimed(folder, Group()):
            save_checkpoint(path, shards, run, tokenizer, Group(), self.read)
        return path


class OwnCheckpoint(Pretrained):
    """A chosen checkpoint of ours. Adapters come merged."""

    def __init__(self, choice: Choice, averaged: bool = False) -> None:
        checkpoint, self.notices = choice.checkpoint, choice.notices
        assert checkpoint
        self.checkpoint = checkpoint
        self._checkpoint, self._run = checkpoint, checkpoint.manifest.run
        self.name, flags = str(checkpoint.path), self._run["flags"]
        model, self.model_type = ModelConfig.from_stored(flags), self._run.get("model_type")
        self.model = dataclasses.replace(
            model,
            max_position_embeddings=model.max_position_embeddings or flags.get("seq_length"),
            model_vocab_size=model.vocab_rows(self._run["tokenizer"]["vocab_size"]),
        )
        self._stored, self._kind = checkpoint.shapes(), AVERAGE if averaged else WEIGHT
        self._shapes = {name: shape for name, shape in self._stored.items() if not is_adapter(name)}
        if averaged and not any(
            AVERAGE in each.kinds for each in checkpoint.manifest.tensors.values()
        ):
            raise UserError(f"{self.name} holds no moving average. Drop --ema.")

    @property
    def shapes(self) -> dict[str, Shape]:
        return self._shapes

    @property
    def dtype(self) -> str:
        return self._run["flags"].get("imported_dtype", "float32")

    @property
    def fingerprint(self) -> str:
        flags = self._run["flags"]
        scale = flags["lora_alpha"] / flags["lora_rank"] if flags.get("lora_rank") else None
        return digest([self._checkpoint.fingerprint, self._kind, scale])

    def tokenizer(self) -> Tokenizer:
        folder = self._checkpoint.path / TOKENIZER_FOLDER
        return load_saved_tokenizer(folder, self._run["tokenizer"])

    def unmerged(self) -> Self:
        """The same checkpoint, with its adapters as weights of their own."""
        apart = copy.copy(self)
        apart._shapes = self._stored
        return apart

    def read(self, name: str, box: Box) -> Tensor:
        require_own_layers(self._checkpoint, ())
        return self._values(name, box)

    def fill(self, shards: Iterable[tuple[str, Shard]], progress: Callable[[], None]) -> None:
        """Reads in one pass over the files all that has no adapter to merge."""
        own = [shard for kind, shard in shards if kind == WEIGHT and shard.name in self.shapes]
        merged = [(WEIGHT, shard) for shard in own if self._has_adapter(shard.name)]
        plain = (shard for shard in own if not self._has_adapter(shard.name))
        self._checkpoint.fill(((self._kind_of(shard.name), shard) for shard in plain), progress)
        super().fill(merged, progress)

    def _has_adapter(self, name: str) -> bool:
        """Whether one is to be merged into this weight."""
        adapter = f"{name.removesuffix('.weight')}.lora_a"
        return adapter in self._stored and adapter not in self._shapes

    def _values(self, name: str, box: Box) -> Tensor:
        values, layer = self._read(name, box), name.removesuffix(".weight")
        if not self._has_adapter(name):
            return values
        (*first, row, column), (*experts, rows, columns) = box
        rank, alpha = self._run["flags"]["lora_rank"], self._run["flags"]["lora_alpha"]
        a = self._read(f"{layer}.lora_a", Box((*first, 0, column), (*experts, rank, columns)))
        b = self._read(f"{layer}.lora_b", Box((*first, row, 0), (*experts, rows, rank)))
        return (values.baddbmm_ if experts else values.addmm_)(b, a, alpha=alpha / rank)

    def _read(self, name: str, box: Box) -> Tensor:
        shard = Shard(
            name, self._checkpoint.manifest.tensors[name].shape, box, torch.empty(box.shape)
        )
        self._checkpoint.fill([(self._kind_of(name), shard)])
        return shard.values

    def _kind_of(self, name: str) -> str:
        """What is frozen has no average."""
        kinds = self._checkpoint.manifest.tensors[name].kinds
        return next((kind for kind in (self._kind, BUFFER) if kind in kinds), WEIGHT)


def require_own_layers(checkpoint: Checkpoint | None, present: Sequence[str]) -> None:
    """Refuses to run or export a model without some of the layers that it was trained with."""
    if checkpoint and (missing := [n for n in checkpoint.own_layers if n not in present]):
        used = checkpoint.manifest.run["flags"].get("customize") or "FILE.py:NAME"
        raise UserError(
            f"{checkpoint.path} is no plain language model: `customize` added, changed or removed "
            f"its layer {missing[0]}, and a checkpoint holds no code. It cannot be exported. To "
            f"run it, give the function that trained it: --customize {used}"
        )


def is_adapter(name: str) -> bool:
    return name.endswith((".lora_a", ".lora_b"))
