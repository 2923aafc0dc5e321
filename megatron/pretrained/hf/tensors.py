"""The ways in which one of our weights is stored by transformers. Each can be undone exactly."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megatron.config.model import ModelConfig


class Interleaving(NamedTuple):
    """Our fused weights run group by group, with so many rows of each part in a group."""

    groups: int
    rows: tuple[int, ...]

    @classmethod
    def of(cls, name: str, model: ModelConfig) -> "Interleaving":
        if ".qkv." not in name:
            return cls(model.ffn_size, (1, 1))
        queries, size = model.num_attention_heads // model.query_groups, model.head_size
        return cls(model.query_groups, (queries * size, size, size))

    def split(self, fused: Tensor) -> list[Tensor]:
        parts = fused.unflatten(0, (self.groups, -1)).split(list(self.rows), dim=1)
        return [part.flatten(0, 1) for part in parts]

    def fuse(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat([part.unflatten(0, (self.groups, -1)) for part in parts], 1).flatten(0, 1)


class Form:
    """As it is. `names` are those of transformers' tensors, or of the modules that have them."""

    def __init__(self, *names: str) -> None:
        self.names = names

    def theirs(self, ours: Tensor, order: Interleaving) -> list[Tensor]:
        return [ours]

    def ours(self, theirs: Sequence[Tensor], order: Interleaving) -> Tensor:
        return theirs[0]


class Parts(Form):
    """Query, key and value, or gate and up, each on its own."""

    def theirs(self, ours: Tensor, order: Interleaving) -> list[Tensor]:
        return order.split(ours)

    def ours(self, theirs: Sequence[Tensor], order: Interleaving) -> Tensor:
        return order.fuse(theirs)


class Joined(Form):
    """The parts one after another."""

    def theirs(self, ours: Tensor, order: Interleaving) -> list[Tensor]:
        return [torch.cat(order.split(ours))]

    def ours(self, theirs: Sequence[Tensor], order: Interleaving) -> Tensor:
        return order.fuse(theirs[0].split([order.groups * rows for rows in order.rows]))


class Transposed(Form):
    """GPT-2's `Conv1D` keeps its matrix as [input, output]."""

    def __init__(self, inner: Form | str) -> None:
        self._inner = Form(inner) if isinstance(inner, str) else inner
        super().__init__(*self._inner.names)

    def theirs(self, ours: Tensor, order: Interleaving) -> list[Tensor]:
        return [each.t() for each in self._inner.theirs(ours, order)]

    def ours(self, theirs: Sequence[Tensor], order: Interleaving) -> Tensor:
        return self._inner.ours([each.t() for each in theirs], order)


class Counterpart(NamedTuple):
    """Where one of our weights is in a family."""

    names: list[str]
    form: Form
    order: Interleaving

    @property
    def is_same(self) -> bool:
        return type(self.form) is Form

    def shapes(self, ours: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        """From a tensor without columns. A meta tensor would have torch import its compiler."""
        theirs = self.form.theirs(torch.empty(ours[0], *(0 for _ in ours[1:])), self.order)
        shapes = (tuple(size or ours[-1] for size in each.shape) for each in theirs)
        return dict(zip(self.names, shapes, strict=True))
