"""A parameter that knows its place in the unsharded model."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from megatron import kernels
from megatron.parallel.boxes import Box, Shape
from megatron.parallel.group import Group


@dataclass(frozen=True)
class Placement:
    """Read by initialisation, the gradient norm and checkpoints."""

    #: Of the whole tensor, without padding.
    shape: Shape
    #: What this rank holds. Rows past the end of `shape` are padding, and stay zero.
    box: Box
    #: Whether every tensor-parallel rank holds the same box.
    is_replicated: bool

    @classmethod
    def replicated(cls, shape: Shape) -> "Placement":
        return cls(shape, Box.whole(shape), is_replicated=True)

    @classmethod
    def split(cls, shape: Shape, axis: int, group: Group, padded_rows: int = 0) -> "Placement":
        offset, local = [0] * len(shape), [padded_rows or shape[0], *shape[1:]]
        share = group.share(local[axis])
        offset[axis], local[axis] = share.start, len(share)
        return cls(shape, Box(tuple(offset), tuple(local)), is_replicated=False)

    @cached_property
    def real(self) -> Box:
        """The box without its padding."""
        return self.box.overlap(Box.whole(self.shape))


class Shard(NamedTuple):
    """A view of live state, and where it lies in the global tensor `name`."""

    name: str
    shape: Shape
    box: Box
    values: Tensor


class Weight(nn.Parameter):
    """Layers declare weights without storage; `materialize` gives them a name and values."""

    placement: Placement
    #: Initial values are drawn from N(mean, std²).
    distribution: tuple[float, float]
    global_name: str
    #: Its learning rate over that of the schedule.
    lr_factor: float = 1
    #: A view of the flat gradient buffer, once an optimizer owns the weight.
    main_grad: Tensor | None = None
    #: While this is a list, work on the gradient is put there and not done.
    postponed: list[Callable[[], object]] | None = None

    @classmethod
    def declare(cls, placement: Placement, *, mean: float = 0.0, std: float = 0.0) -> "Weight":
        weight = cls(torch.empty(placement.box.shape, device="meta"))
        weight.placement, weight.distribution = placement, (mean, std)
        return weight

    @classmethod
    def named(cls, name: str, values: Tensor, placement: Placement, trainable: bool) -> "Weight":
        weight = cls(values, requires_grad=trainable)
        weight.global_name, weight.placement = name, placement
        return weight

    def materialize(
        self, name: str, seed: int, device: torch.device, dtype: torch.dtype
    ) -> "Weight":
        """Draw this rank's part of the values that the name and the seed determine."""
        placement, (mean, std) = self.placement, self.distribution
        values = torch.zeros(placement.box.shape, device=device, dtype=dtype)
        real = values[: placement.real.shape[0]]
        if std and real.numel():
            # A vector counts as one column.
            (row, column, *_), (_, columns, *_) = (*placement.box.offset, 0), (*placement.shape, 1)
            key, rows = kernels.random_key(seed, name), real.view(len(real), -1)
            kernels.backend(rows).fill_normal(rows, key, std, row * columns + column, columns)
        if mean:
            real += mean
        weight = Weight.named(name, values, placement, self.requires_grad)
        weight.lr_factor = self.lr_factor
        return weight

    def add_gradient(self, add_to: Callable[[Tensor], object]) -> Tensor | None:
        """Have `add_to(total)` add to the gradient. Returns what backward should return for it."""
        if not self.requires_grad:
            return None
        if self.main_grad is None:
            add_to(total := torch.zeros_like(self))
            return total
        if self.postponed is None:
            add_to(self.main_grad)
        else:
            self.postponed.append(partial(add_to, self.main_grad))
        return None

    def shards(self, flat: Tensor, start: int = 0) -> Iterator[Shard]:
        """`flat` stands for this weight's elements from `start` on. Padding is left out."""
        placement = self.placement
        stop = min(start + len(flat), placement.real.volume)
        for box in placement.box.cut(start, stop):
            values, flat = flat[: box.volume], flat[box.volume :]
            yield Shard(self.global_name, placement.shape, box, values.view(box.shape))

    @property
    def is_vector(self) -> bool:
        """A bias or a norm's gain: too small to shard, and free of weight decay."""
        return self.ndim < 2
