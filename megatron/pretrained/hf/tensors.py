"""The ways in which one of our weights is stored by transformers. Each can be undone exactly."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megatron.parallel.weight import FusedParts


class Form:
    """A weight that is stored as it is. `names` are those of transformers' tensors, or modules."""

    def __init__(self, *names: str) -> None:
        self.names = names

    def theirs(self, ours: Tensor, order: FusedParts) -> list[Tensor]:
        return [ours]

    def ours(self, theirs: Sequence[Tensor], order: FusedParts) -> Tensor:
        return theirs[0]


class Parts(Form):
    """Query, key and value, or gate and up, each on its own."""

    def theirs(self, ours: Tensor, order: FusedParts) -> list[Tensor]:
        return order.split(ours)

    def ours(self, theirs: Sequence[Tensor], order: FusedParts) -> Tensor:
        return order.fuse(theirs)


class Joined(Form):
    """The parts one after another."""

    def theirs(self, ours: Tensor, order: FusedParts) -> list[Tensor]:
        return [torch.cat(order.split(ours))]

    def ours(self, theirs: Sequence[Tensor], order: FusedParts) -> Tensor:
        groups = len(theirs[0]) // sum(order.rows)
        return order.fuse(theirs[0].split([groups * rows for rows in order.rows]))


class Transposed(Form):
    """GPT-2's `Conv1D` keeps its matrix as [input, output]."""

    def __init__(self, inner: Form | str) -> None:
        self._inner = Form(inner) if isinstance(inner, str) else inner
        super().__init__(*self._inner.names)

    def theirs(self, ours: Tensor, order: FusedParts) -> list[Tensor]:
        return [each.t() for each in self._inner.theirs(ours, order)]

    def ours(self, theirs: Sequence[Tensor], order: FusedParts) -> Tensor:
        return self._inner.ours([each.t() for each in theirs], order)


class Counterpart(NamedTuple):
    """Where one of our weights is in a family."""

    names: list[str]
    form: Form
    order: FusedParts

    @property
    def is_same(self) -> bool:
        return type(self.form) is Form

    @property
    def is_stack(self) -> bool:
        """Whether ours holds a matrix for each expert, whose number is a `*` in the names."""
        return "*" in self.names[0]

    def expert(self, number: int) -> "Counterpart":
        return self._replace(names=[name.replace("*", str(number)) for name in self.names])

    def shapes(self, ours: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        """Their shapes, from a tensor without columns: a meta one would import torch's compiler."""
        if self.is_stack:
            one = self._replace(names=[name.replace("*", "{}") for name in self.names])
            shapes_of_one = one.shapes(ours[1:]).items()
            return {name.format(n): shape for n in range(ours[0]) for name, shape in shapes_of_one}
        theirs = self.form.theirs(torch.empty(ours[0], *(0 for _ in ours[1:])), self.order)
        shapes = (tuple(size or ours[-1] for size in each.shape) for each in theirs)
        return dict(zip(self.names, shapes, strict=True))
