"""Rewrites a model with the gains and the rotary pairs that a family of transformers has."""

import dataclasses

import torch
from torch import Tensor

from megatron.config.divisors import round_up
from megatron.config.model import ModelConfig
from megatron.data.tokenizer import Tokenizer
from megatron.parallel.boxes import Box, Shape
from megatron.pretrained.hf.family import Family
from megatron.pretrained.reader import Pretrained

#: The modules whose rows are the channels of heads.
_BY_HEAD = "attention.qkv", "attention.q_norm", "attention.k_norm"


def conventional(model: ModelConfig, family: Family) -> ModelConfig:
    """The flags of the model that `Conventional` makes of this one."""
    plus_one = bool(family.implied.get("apply_layernorm_1p"))
    return dataclasses.replace(model, apply_layernorm_1p=plus_one, rotary_interleaved=False)


class Conventional(Pretrained):
    """The same function as `source`, with the family's gains and without --rotary-interleaved.

    The channels of queries and keys are put in a new order, which their products cannot tell.
    """

    def __init__(self, source: Pretrained, family: Family) -> None:
        self._source, self.model = source, conventional(source.model, family)
        self.name, self.notices, self.checkpoint = source.name, source.notices, source.checkpoint

    @property
    def shapes(self) -> dict[str, Shape]:
        return self._source.shapes

    @property
    def dtype(self) -> str:
        """A gain that is shifted by 1 would lose digits in 16 bits."""
        is_shifted = self.model.apply_layernorm_1p != self._source.model.apply_layernorm_1p
        return "float32" if is_shifted else self._source.dtype

    def tokenizer(self) -> Tokenizer | None:
        return self._source.tokenizer()

    def read(self, name: str, box: Box) -> Tensor:
        model = self._source.model
        moves = model.rotary_interleaved and name.rpartition(".")[0].endswith(_BY_HEAD)
        values = self._reordered(name, box) if moves else self._source.read(name, box)
        offset = model.apply_layernorm_1p - self.model.apply_layernorm_1p
        return values.float() + offset if offset and name.endswith("norm.weight") else values

    def _reordered(self, name: str, box: Box) -> Tensor:
        """Reads the whole heads that the box touches, and takes its rows from those."""
        model, ((first, *offset), (count, *shape)) = self.model, box
        size, turned = model.head_size, model.rotary_channels
        start, stop = first - first % size, round_up(first + count, size)
        heads = self._source.read(name, Box((start, *offset), (stop - start, *shape)))
        order = torch.tensor([*range(0, turned, 2), *range(1, turned, 2), *range(turned, size)])
        rows = torch.arange(first, first + count)
        slots = model.num_attention_heads // model.query_groups + 2
        is_value = (rows // size % slots == slots - 1) & (".qkv." in name)
        moved = rows - rows % size + order[rows % size]
        return heads[torch.where(is_value, rows, moved) - start]
