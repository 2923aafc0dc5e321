"""The distributed optimizer's state in a `torch_dist` checkpoint, where it lies in flat buckets.

Each TP and PP rank has a buffer for each of its chunks. Under EP the experts have an optimizer of
their own, with buffers for each ETP, EP and PP rank.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection
from functools import cache, cached_property
from typing import Any

from megatron.optim.rules import WEIGHT
from megatron.parallel.boxes import Box
from megatron.pretrained.foreign.format import MASTER, Format
from megatron.pretrained.foreign.lazy import Lazy, joined, part_of, run_of, transposed
from megatron.pretrained.foreign.legacy import flat_state
from megatron.pretrained.foreign.names import HEAD, WORDS, block_of, is_of_experts
from megatron.pretrained.foreign.pickles import TorchFile
from megatron.pretrained.foreign.placing import buffer_starts, joined_buckets, misfit_at
from megatron.pretrained.foreign.stages import Stage, Stages

OF_RANK = "optimizer.distributed.dp_group_idx_{}"
#: The start of the keys of the second optimizer of a chain.
SECOND = "chained_1."
_BUCKET = re.compile(r"(.*)\.gbuf_idx_(\d+)\.dtype_.*\.bucket_idx_(\d+)\.(\w+)")
#: So many matrices of a block are compared with their masters, to tell the orders apart.
_WITNESSES = 12

#: By kind of state.
Flat = dict[str, Lazy]


class Buckets:
    """It is false if the checkpoint has no such state."""

    def __init__(
        self,
        owner: Format,
        keys: Collection[str],
        tensor: Callable[[str], Lazy],
        stored_object: Callable[[str], TorchFile],
    ) -> None:
        self._owner, self._keys, self._tensor, self._object = owner, keys, tensor, stored_object
        self._placed, self._buffers = cache(self._place), cache(self._read_buffers)
        buckets: dict[str, Any] = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
        matches = filter(None, map(_BUCKET.fullmatch, keys))
        for match in sorted(matches, key=lambda each: int(each[3])):
            kind = MASTER if match[4] == "param" else match[4]
            buckets[match[1]][int(match[2])][kind].append(match[0])
        gathered = (key for key in keys if key.endswith(".param_state"))
        #: The buckets' keys: by rank, buffer and kind.
        self._ranks: dict[str, Any] = {key.removesuffix(".param_state"): {} for key in gathered}
        self._ranks |= buckets
        self._is_chained = any(rank.startswith(SECOND) for rank in self._ranks)

    def __bool__(self) -> bool:
        return bool(self._ranks)

    def tensor(self, kind: str, name: str) -> Lazy:
        owner, is_second = self._owner, self._is_chained and is_of_experts(name)

        def shard(rank: int) -> Lazy:
            return self._placed(self._stages.home(name), rank, is_second)(kind, name)

        tensor = owner.joined_shards(kind, name, shard)
        if not (owner.model.gate and ".up." in name):
            return tensor
        # Each rank has its own two halves, where the weights have two for all ranks.
        ranks = len(owner.holders(name))
        rows = tensor.shape[0] // ranks // 2
        halves = (
            _rows(tensor, (2 * n + half) * rows, rows) for half in (0, 1) for n in range(ranks)
        )
        return joined(owner.label(kind, name), [*halves])

    @cached_property
    def _stages(self) -> Stages:
        owner, ranks = self._owner, sum(not rank.startswith(SECOND) for rank in self._ranks)
        chunks = len(self._buffers(0, 0, False))
        return Stages(owner.args, owner.model.num_layers, ranks // owner.tp, chunks)

    def _read_buffers(self, pp: int, rank: int, is_second: bool) -> dict[int, Flat]:
        owner = self._owner
        size = owner.etp * owner.ep if is_second else owner.tp
        name = SECOND * is_second + OF_RANK.format(pp * size + rank % size)
        if not self._ranks[name]:
            file = self._object(f"{name}.param_state")
            (state,) = file.content
            return {n: flat_state(file, state, n) for n in state if isinstance(n, int)}
        key = f"{name}.per_bucket_numel_unpadded"
        sizes = self._object(key).content[0] if key in self._keys else None
        return {
            number: {
                kind: joined_buckets(name, [*map(self._tensor, keys)], sizes and sizes[number])
                for kind, keys in kinds.items()
            }
            for number, kinds in self._ranks[name].items()
        }

    def _flat(self, stage: Stage, rank: int, is_second: bool) -> Flat:
        """A chunk without experts has no buffer for them."""
        (pp, chunk), marks = stage, self._owner.model.expert_layers
        if is_second:
            earlier = (self._stages.blocks[pp, each] for each in range(chunk))
            chunk = sum(any(marks[block] for block in blocks) for blocks in earlier)
        return self._buffers(pp, rank, is_second)[chunk]

    def _place(self, stage: Stage, rank: int, is_second: bool) -> Callable[[str, str], Lazy]:
        """Finds the order of a chunk's weights. The result gives a shard by its kind and name."""
        owner, flat = self._owner, self._flat(stage, rank, is_second)
        orders = self._stages.parameter_orders(stage, owner.shapes, owner.experts_of(rank))
        for names, transposes in orders:
            weights = {}
            for name in names:
                if not self._is_chained or is_of_experts(name) == is_second:
                    shard = self._their_shard(name, rank)
                    is_turned = transposes and is_of_experts(name)
                    weights[name] = transposed(shard) if is_turned else shard
            starts = buffer_starts(flat[MASTER], [*weights.items()]) or {}
            misfits = (misfit_at(flat[MASTER], starts[n], weights[n]) for n in _witnesses(weights))
            if starts and all(each <= 1 for each in misfits):
                break
        else:
            raise owner.cannot_place(
                f"the buckets of stage {stage[0]} do not hold the weights in a known order"
            )

        def shard_of(kind: str, name: str) -> Lazy:
            stored = run_of(flat[kind], starts[name], weights[name].shape)
            return transposed(stored) if transposes and is_of_experts(name) else stored

        return shard_of

    def _their_shard(self, name: str, rank: int) -> Lazy:
        """A weight as one of their ranks held it."""
        owner = self._owner
        name = name if name in owner.shapes or name != HEAD else WORDS
        whole, shape = owner.tensor(WEIGHT, name), owner.shard_shape(name)
        dim, ranks = owner.shard_dim(name), len(owner.holders(name))
        if owner.model.gate and ".up." in name:
            rows = shape[0] // 2
            return joined(
                name, [_rows(whole, (h * ranks + rank % ranks) * rows, rows) for h in (0, 1)]
            )
        offset = tuple(rank % ranks * size * (each == dim) for each, size in enumerate(shape))
        return part_of(whole, Box(offset, shape))


def _witnesses(weights: dict[str, Lazy]) -> list[str]:
    """The first matrices of the blocks, and the first of the experts."""
    matrices = [n for n, each in weights.items() if block_of(n) is not None and len(each.shape) > 1]
    return matrices[:_WITNESSES] + [*filter(is_of_experts, matrices)][:_WITNESSES]


def _rows(tensor: Lazy, first: int, count: int) -> Lazy:
    rest = tensor.shape[1:]
    return part_of(tensor, Box((first, *(0 for _ in rest)), (count, *rest)))
