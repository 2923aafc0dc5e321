"""Weights that are treated alike, in one flat buffer. ZeRO decides what a rank keeps of it."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from megatron.config.divisors import round_up
from megatron.parallel.group import Group, Wait, no_wait
from megatron.parallel.weight import Shard, Weight

#: In elements. The fastest GEMMs and vector loads want aligned addresses.
_ALIGNMENT = 64


@dataclass(frozen=True)
class Sharding:
    """How a bucket relates to its counterparts on other ranks."""

    data: Group
    #: Of ZeRO (Rajbhandari et al., 2020): 1 shards the update, 2 the gradients, 3 the weights.
    stage: int
    #: Whether the data-parallel gradients are averaged, not summed.
    averages: bool = False
    #: Other groups whose ranks each hold a term of the same gradient.
    partners: tuple[Group, ...] = ()
    #: False for all but one of the tensor and pipeline ranks that hold the same weights.
    is_original: bool = True


class Bucket:
    """Takes over its weights' storage, and gives each a `main_grad`.

    What a stage keeps sharded has storage for the whole only while it is in use. The weights and
    their gradients stay views of the same two tensors throughout.
    """

    def __init__(self, weights: Sequence[Weight], sharding: Sharding, grad_dtype: torch.dtype):
        self.weights, self.sharding = weights, sharding
        self.trainable, self.of_vectors = weights[0].requires_grad, weights[0].is_vector
        sizes = (round_up(weight.numel(), _ALIGNMENT) for weight in weights)
        *self._offsets, length = itertools.accumulate(sizes, initial=0)
        length = round_up(length, _ALIGNMENT * sharding.data.size)
        #: The elements that this rank counts and saves, and those that it updates.
        self.share = sharding.data.share(length)
        self.owned = self.share if sharding.stage else range(length)

        self._values = weights[0].new_zeros(length)
        self._grads = weights[0].new_zeros(length if self.trainable else 0, dtype=grad_dtype)
        for weight, offset in zip(weights, self._offsets, strict=True):
            place = slice(offset, offset + weight.numel())
            weight.data = self._values[place].view_as(weight).copy_(weight.detach())
            if self.trainable:
                weight.main_grad = self._grads[place].view_as(weight)

        owned = slice(self.owned.start, self.owned.stop)
        self._owned_slice = owned
        self.owned_values, self.owned_grads = self._values[owned], self._grads[owned]
        if sharding.stage >= 2:
            self.owned_grads = self.owned_grads.clone()
            _free(self._grads)
        if sharding.stage == 3:
            self.owned_values = self.owned_values.clone()
            _free(self._values)
        self._gathering: Wait = no_wait
        self._reducing: Wait | None = None

    def start_param_sync(self) -> None:
        """`owned_values` has changed. Under stage 3 the others see that at the next `prefetch`."""
        if self.sharding.stage in (1, 2):
            self._gathering = self.sharding.data.start_all_gather(self._values)

    def prefetch(self) -> None:
        if self.sharding.stage == 3 and _allocate(self._values):
            self._values[self._owned_slice] = self.owned_values
            self._gathering = self.sharding.data.start_all_gather(self._values)

    def finish_param_sync(self) -> None:
        self._gathering()
        self._gathering = no_wait

    def reshard(self) -> None:
        if self.sharding.stage == 3:
            self.finish_param_sync()
            _free(self._values)

    def offload(self) -> Tensor:
        """Frees the resident values, and returns a copy of them on the host."""
        self.finish_param_sync()
        copy = self._resident.to("cpu", copy=True)
        _free(self._resident)
        return copy

    @contextlib.contextmanager
    def onloaded(self, copy: Tensor) -> Iterator[None]:
        _allocate(self._resident)
        self._resident.copy_(copy)
        yield
        _free(self._resident)

    @property
    def _resident(self) -> Tensor:
        return self.owned_values if self.sharding.stage == 3 else self._values

    def zero_gradients(self, late: bool) -> None:
        """If `late`, that is left to `open_gradients`, and until then they have no storage."""
        if self.sharding.stage >= 2:
            self.owned_grads.zero_()
        elif late:
            _free(self._grads)
        else:
            self._grads.zero_()

    def open_gradients(self) -> None:
        """Make the weights' `main_grad` ready to be added to."""
        self.finish_reduce()
        if _allocate(self._grads):
            self._grads.zero_()

    def start_reduce(self) -> None:
        data = self.sharding.data
        if self.sharding.averages:
            self._grads /= data.size
        start = data.start_reduce_scatter if self.sharding.stage else data.start_all_reduce
        self._reducing = start(self._grads)

    def finish_reduce(self) -> None:
        if self._reducing is None:
            return
        self._reducing()
        self._reducing = None
        if self.sharding.stage >= 2:
            self.owned_grads += self._grads[self._owned_slice]
            _free(self._grads)

    def counted(self, owned: Tensor) -> Tensor:
        """The part of a tensor over `owned` that no other rank answers for."""
        start = self.share.start - self.owned.start
        return owned[start : start + len(self.share) * self.sharding.is_original]

    def counted_shards(self, owned: Tensor) -> Iterator[Shard]:
        """Over all ranks, these cover each weight exactly once."""
        return self._shards(self.counted(owned), self.share.start)

    def owned_shards(self, owned: Tensor) -> Iterator[Shard]:
        return self._shards(owned, self.owned.start)

    def resident_shards(self) -> Iterator[Shard]:
        """The working weights that this rank keeps between steps."""
        self.finish_param_sync()
        if self.sharding.stage == 3:
            return self.owned_shards(self.owned_values)
        return self._shards(self._values, 0)

    def _shards(self, flat: Tensor, start: int) -> Iterator[Shard]:
        for weight, offset in zip(self.weights, self._offsets, strict=True):
            yield from weight.shards(flat[max(0, offset - start) :], max(0, start - offset))


def _allocate(flat: Tensor) -> bool:
    """Give a freed tensor, and all its views, storage again. False if it has some."""
    storage = flat.untyped_storage()
    if storage.size():
        return False
    storage.resize_(flat.nbytes)
    return True


def _free(flat: Tensor) -> None:
    flat.untyped_storage().resize_(0)
