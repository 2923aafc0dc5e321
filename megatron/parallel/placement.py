"""Where a weight lies on the mesh of ranks.

Along each axis of the mesh a weight is one of three things:

- `Sharded(dim)`: each rank holds a slice of that dimension, and has that slice's whole gradient.
- `REPLICATED`: all ranks hold the same values and see the same inputs, so their gradients agree.
- `PARTIAL`: all ranks hold the same values but see different inputs, so their gradients are summed.

The groups that reduce a gradient follow from this, and so does the one rank that counts a value in
the norm and saves it. Along the pipeline's axis a weight is on the stages whose layers use it.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, Self, cast

from torch import Tensor

from megatron.config.errors import UserError
from megatron.config.topology import Axis
from megatron.parallel.boxes import Box, Shape
from megatron.parallel.group import Group


class Sharded(NamedTuple):
    """Split evenly along one of the tensor's dimensions."""

    dim: int


Spread = Sharded | Literal["replicated", "partial"]
REPLICATED: Spread = "replicated"
PARTIAL: Spread = "partial"


class Axes(NamedTuple):
    """How a weight is spread along each axis of the mesh. It has None along the other folding's."""

    tp: Spread | None = REPLICATED
    dp: Spread | None = PARTIAL
    cp: Spread | None = PARTIAL
    etp: Spread | None = None
    ep: Spread | None = None
    edp: Spread | None = None

    @classmethod
    def of_experts(cls, etp: Spread) -> Self:
        return cls(None, None, None, etp, Sharded(0), PARTIAL)

    def where(self, spread: Spread) -> tuple[Axis, ...]:
        pairs = zip(self._fields, self, strict=True)
        return tuple(cast(Axis, axis) for axis, its in pairs if its == spread)


@dataclass(frozen=True)
class Placement:
    """A weight's global shape, this rank's box of it, and how the ranks share it."""

    #: The whole tensor's, without padding.
    shape: Shape
    #: Rows past the end of `shape` are padding, and stay zero.
    box: Box
    axes: Axes

    @classmethod
    def whole(cls, shape: Shape, tp: Spread = REPLICATED) -> Self:
        return cls(shape, Box.whole(shape), Axes(tp))

    @classmethod
    def sharded(cls, shape: Shape, dim: int, tp_group: Group, padded_rows: int = 0) -> Self:
        offset, local = [0] * len(shape), [padded_rows or shape[0], *shape[1:]]
        if local[dim] % tp_group.size:
            raise UserError(
                f"{tp_group.size} TP ranks cannot share dimension {dim} of a weight of the shape "
                f"{shape}. Change its size, or --tensor-model-parallel-size."
            )
        share = tp_group.share(local[dim])
        offset[dim], local[dim] = share.start, len(share)
        return cls(shape, Box(tuple(offset), tuple(local)), Axes(Sharded(dim)))

    def stacked(self, experts: int, ep_group: Group) -> Self:
        """One such weight for each expert, along a new first dimension. Its TP becomes ETP."""
        own, tp = ep_group.share(experts), self.axes.tp
        assert tp is not None
        box = Box((own.start, *self.box.offset), (len(own), *self.box.shape))
        etp = Sharded(tp.dim + 1) if isinstance(tp, Sharded) else tp
        return type(self)((experts, *self.shape), box, Axes.of_experts(etp))

    @cached_property
    def real(self) -> Box:
        """The box without its padding."""
        return self.box.overlap(Box.whole(self.shape))

    @property
    def is_sharded(self) -> bool:
        return any(isinstance(spread, Sharded) for spread in self.axes)


class Shard(NamedTuple):
    """A view of live state, and where it lies in the global tensor `name`."""

    name: str
    shape: Shape
    box: Box
    values: Tensor
