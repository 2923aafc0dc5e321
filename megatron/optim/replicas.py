"""Checks that what several ranks hold a copy of is still the same on all, bit for bit."""

import itertools
from collections.abc import Iterable

import torch
from torch import Tensor

from megatron.optim.optimizer import Optimizer
from megatron.optim.rules import BUFFER
from megatron.parallel.boxes import Box
from megatron.parallel.placement import Shard
from megatron.parallel.world import World


def drifted_tensors(optimizer: Optimizer, world: World, buffers: Iterable[Shard] = ()) -> list[str]:
    """The names of the tensors whose copies differ: over TP or DP, or between tied stages."""
    working = (
        ("working copy", shard)
        for master in optimizer.masters
        for shard in master.bucket.resident_shards()
    )
    held = itertools.chain(working, optimizer.owned_shards(), ((BUFFER, b) for b in buffers))
    digests = {(shard.name, kind, shard.box): _digest(shard.values) for kind, shard in held}
    first_seen: dict[tuple[str, str, Box], int] = {}
    drifted = {
        key[0]
        for of_rank in world.control.gather(digests)
        for key, digest in of_rank.items()
        if first_seen.setdefault(key, digest) != digest
    }
    return world.control.broadcast(sorted(drifted))


def _digest(values: Tensor) -> int:
    """Weighing each bit pattern by its place keeps opposite roundings from cancelling."""
    bits = values.flatten().view(torch.int32 if values.element_size() == 4 else torch.int16)
    places = torch.arange(1, 2 * len(bits), 2, device=bits.device)
    return int(places.mul_(bits).sum())
