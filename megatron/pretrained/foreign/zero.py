"""The optimizer's state in DeepSpeed's checkpoints: flat tensors, one for each parameter group.

ZeRO and the bf16 optimizer cut each among the DP ranks, and say which weight is where. At stage 0
it is whole, and its weights are known only by their order.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

from megatron.pretrained.foreign.format import MASTER, MOMENTS, Format, counters_in
from megatron.pretrained.foreign.lazy import Lazy, deferred, joined, run_of
from megatron.pretrained.foreign.names import HEAD, block_of
from megatron.pretrained.foreign.pickles import TorchFile, fields_of
from megatron.pretrained.foreign.placing import group_orders

_PARTITION = "zero_pp_rank_{}_mp_rank_{:02d}_optim_states.pt"

#: Gives a run of a weight's elements, for a kind of state.
Fragment = Callable[[str], Lazy]


def model_states(path: Path, rank: int) -> TorchFile:
    """The file of a model-parallel rank, which is stage x TP + the TP rank."""
    return TorchFile(path / f"mp_rank_{rank:02d}_model_states.pt")


class Partitioned:
    """The state under ZeRO-1, ZeRO-2 or the bf16 optimizer."""

    def __init__(self, owner: Format, our_name: Callable[[str], str | None]) -> None:
        self._owner, self._our_name = owner, cache(our_name)
        self._file, self._fragments = cache(self._open), cache(self._read_fragments)
        self._prefix = "bf16_" * any(owner.path.glob("bf16_zero_*"))

    def counters(self) -> dict[str, float]:
        file = self._file(0, 0)
        return counters_in(file, file.content["optimizer_state_dict"])

    def shard(self, kind: str, name: str, tp: int) -> Lazy:
        """From the stage that has the weight. A tied one's copy on the last stage may be stale."""
        owner, block = self._owner, block_of(name)
        depth = name.startswith("head.") if block is None else block / owner.model.num_layers
        # Which stage has a block is not stored, so the likeliest is tried first.
        for stage in sorted(range(owner.pp), key=lambda n: abs(n + 0.49 - depth * owner.pp)):
            rank = stage * owner.tp + tp
            if fragments := self._predicted(name, rank) or self._fragments(rank).get(name):
                label, shape = owner.label(kind, name), owner.shard_shape(name)
                flat = partial(joined, label, [fragment(kind) for fragment in fragments])
                return run_of(deferred(label, (math.prod(shape),), flat), 0, shape)
        raise owner.cannot_place(f"no partition has {name}")

    def _open(self, dp: int, rank: int) -> TorchFile:
        return TorchFile(self._owner.path / (self._prefix + _PARTITION.format(dp, rank)))

    def _predicted(self, name: str, rank: int) -> list[Fragment]:
        """A weight's parts, without opening the files of all DP ranks. Empty if that fails.

        A group is a run of the matrices or of the vectors, and its partitions are equally long.
        """
        owner, state = self._owner, self._file(0, rank).content["optimizer_state_dict"]
        alike = [n for n, shape in owner.shapes.items() if len(shape) == len(owner.shapes[name])]
        sizes = [math.prod(owner.shard_shape(n)) for n in alike[: alike.index(name) + 1]]
        firsts = (self._our_name(next(iter(m), "")) for m in state.get("param_slice_mappings", ()))
        groups = [(alike.index(n), g) for g, n in enumerate(firsts) if n in alike[: len(sizes)]]
        if not groups:
            return []
        first, group = max(groups)
        start, stop = sum(sizes[first:-1]), sum(sizes[first:])
        length = len(state["single_partition_of_fp32_groups"][group])
        places = [
            (dp, max(start - dp * length, 0), min(stop - dp * length, length))
            for dp in range(start // length, -(-stop // length))
        ]
        if places[-1][0] >= _count(state) or not self._is_at(name, rank, group, *places[0]):
            return []
        return [partial(self._predicted_part, name, rank, group, place) for place in places]

    def _predicted_part(
        self, name: str, rank: int, group: int, place: tuple[int, int, int], kind: str
    ) -> Lazy:
        def find() -> Lazy:
            if not self._is_at(name, rank, group, *place):
                raise self._owner.cannot_place(f"the partitions of {name} are uneven")
            return _fragment([self._file(dp, rank)], group, start, stop - start, kind)

        dp, start, stop = place
        return deferred(name, (stop - start,), find)

    def _is_at(self, name: str, rank: int, group: int, dp: int, start: int, stop: int) -> bool:
        mapping = self._file(dp, rank).content["optimizer_state_dict"]["param_slice_mappings"][
            group
        ]
        found = (fields_of(at) for n, at in mapping.items() if self._our_name(n) == name)
        return next(found, None) == {"start": start, "numel": stop - start}

    def _read_fragments(self, rank: int) -> dict[str | None, list[Fragment]]:
        """The parts of all of a model-parallel rank's weights, in the order of its DP ranks."""
        first = self._file(0, rank).content["optimizer_state_dict"]
        files = [self._file(dp, rank) for dp in range(_count(first))]
        is_mapped = "param_slice_mappings" in first
        fragments: dict[str | None, list[Fragment]] = defaultdict(list)
        for theirs, fragment in _mapped(files) if is_mapped else self._in_order(files, rank):
            fragments[self._our_name(theirs)].append(fragment)
        return fragments

    def _in_order(self, files: list[TorchFile], rank: int) -> Iterator[tuple[str, Fragment]]:
        """Older versions list each group's shapes, in one of two files."""
        groups = files[0].content.get("param_shapes")
        groups = groups or model_states(self._owner.path, rank).content.get("param_shapes")
        if not isinstance(groups, list):
            raise self._owner.cannot_place("it has neither the names nor the groups of its weights")
        for group, shapes in enumerate(groups):
            start = 0
            for name, shape in shapes.items():
                yield name, partial(_fragment, files, group, start, math.prod(shape))
                start += math.prod(shape)


def _count(state: Any) -> int:
    """The number of DP ranks."""
    count = state["partition_count"]
    return max(count) if isinstance(count, list) else count


def _mapped(files: list[TorchFile]) -> Iterator[tuple[str, Fragment]]:
    for file in files:
        for group, mapping in enumerate(
            file.content["optimizer_state_dict"]["param_slice_mappings"]
        ):
            for name, address in mapping.items():
                start, size = (fields_of(address)[key] for key in ("start", "numel"))
                yield name, partial(_fragment, [file], group, start, size)


def _fragment(files: list[TorchFile], group: int, start: int, size: int, kind: str) -> Lazy:
    parts = []
    for file in files:
        state = file.content["optimizer_state_dict"]
        moments = state["base_optimizer_state"]  # An elastic checkpoint has a list of the groups.
        moments = moments["state"] if isinstance(moments, dict) else moments
        masters = state["single_partition_of_fp32_groups"]
        parts.append(file.lazy(masters[group] if kind == MASTER else moments[group][kind]))
    return run_of(joined(f"group {group} of {files[0].path}", parts), start, (size,))


class Unpartitioned:
    """The state at ZeRO stage 0, in float16 or float32. It lies in the `mp_rank` files."""

    def __init__(self, owner: Format, weight: Callable[[str, int], Lazy]) -> None:
        self._owner, self._weight = owner, weight
        self._flat, self._starts = cache(self._join), cache(self._place)
        by_layer = itertools.groupby(owner.shapes, lambda name: (name[:4], block_of(name)))
        *self._layers, head = (list(names) for _, names in by_layer)
        self._layers += [[name for name in head if name != HEAD], [HEAD]]

    def counters(self) -> dict[str, float]:
        file = model_states(self._owner.path, 0)
        return counters_in(file, file.content["optimizer"])

    def shard(self, kind: str, name: str, tp: int) -> Lazy:
        owner = self._owner
        stage = next((n for n in range(owner.pp) if name in self._starts(n)[0]), None)
        if stage is None:
            raise owner.cannot_place(f"no stage has {name}")
        if kind not in (flat := self._flat(stage * owner.tp + tp)):  # Float32 needs no masters.
            return self._weight(name, tp)
        return run_of(flat[kind], self._starts(stage)[0][name], owner.shard_shape(name))

    def _join(self, rank: int) -> dict[str, Lazy]:
        """All of a rank's groups end to end, by kind of state."""
        file = model_states(self._owner.path, rank)
        outer = file.content["optimizer"]
        inner = outer.get("optimizer_state_dict", outer)
        states = [inner["state"][n] for group in inner["param_groups"] for n in group["params"]]
        tensors: dict[str, Any] = {kind: [each[kind] for each in states] for kind in MOMENTS}
        if masters := outer.get("fp32_groups_flat") or [
            *itertools.chain(*outer.get("fp32_groups", ()))
        ]:
            tensors[MASTER] = masters
        return {
            kind: joined(str(file.path), [file.lazy(each.view(-1)) for each in parts])
            for kind, parts in tensors.items()
        }

    def _place(self, stage: int) -> tuple[dict[str, int], int]:
        """Where a stage's weights start, and its next layer. It has as many as fill its state."""
        owner, (total,) = self._owner, self._flat(stage * self._owner.tp)[MOMENTS[0]].shape
        layer = self._starts(stage - 1)[1] if stage else 0
        held: list[str] = []
        while self._size(held) < total and layer < len(self._layers):
            names, layer = self._layers[layer], layer + 1
            is_tied = names == [HEAD] and HEAD not in owner.shapes
            # A tied head is a whole copy of the first layer, and comes before the others.
            held = [*self._layers[0], *held] if is_tied else [*held, *names]
        if self._size(held) != total:
            raise owner.cannot_place(f"that of stage {stage} does not have the size of any layers")
        order = next(group_orders({name: owner.shard_shape(name) for name in held}))
        starts = itertools.accumulate((self._size([name]) for name in order), initial=0)
        return dict(zip(order, starts, strict=False)), layer

    def _size(self, names: list[str]) -> int:
        return sum(math.prod(self._owner.shard_shape(name)) for name in names)
