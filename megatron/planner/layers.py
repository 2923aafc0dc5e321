"""What one rank holds and sends for each layer, read from a copy built without storage."""

import math
from collections import Counter
from collections.abc import Iterable
from functools import cache, cached_property
from typing import NamedTuple

from megatron.config.errors import first_line
from megatron.model.context import LayerContext
from megatron.model.experts import Experts
from megatron.model.gpt import Head
from megatron.model.module import (
    Collective,
    Footprint,
    Load,
    declaring,
    flops_of,
    footprint_of,
)
from megatron.model.sketch import as_declared, sketch
from megatron.optim.bucket import BucketKind
from megatron.parallel.weight import Weight
from megatron.pipeline.layout import PipelineLayout
from megatron.pipeline.loss import TOKENS_AT_ONCE
from megatron.planner.fp8 import Fp8Linears, cast_bytes
from megatron.planner.trace import traced_footprint


class Share(NamedTuple):
    """A rank's part of those weights of a layer that go into one bucket."""

    kind: BucketKind
    elements: int
    #: How many ranks hold different parts of those weights.
    ways: int
    #: The bytes of their FP8 casts.
    casts: int

    @property
    def is_of_experts(self) -> bool:
        return "edp" in self.kind.partial


class Layer:
    """One layer under one layout. Alike layers are one object, so each figure is found once."""

    def __init__(
        self, layout: PipelineLayout, index: int, context: LayerContext, trains: bool
    ) -> None:
        self._model, self._index, self._context = layout.model, index, context
        self.spec, self.is_first = layout.model.layers[index], index == 0
        _, self.flops, _, self.is_built_in, _ = layout.declared[index]
        self._module = sketch(self.spec, context)
        self._declaring = declaring(self._module)
        if not trains:
            self._module.requires_grad_(False)
        self.fp8 = Fp8Linears(self._module)
        #: Why its forward cannot run on the meta device, if that was tried and failed.
        self.trace_failure: str | None = None
        self.footprint = cache(self._footprint)

    @cached_property
    def buckets(self) -> dict[BucketKind, list[Weight]]:
        weights: dict[BucketKind, list[Weight]] = {}
        for path, weight in self._module.named_parameters():
            declared = as_declared(weight, self._module, self.spec.context(self._context))
            kind = BucketKind.of(declared, self.spec.tied.get(path))
            weights.setdefault(kind, []).append(declared)
        return weights

    @cached_property
    def shares(self) -> list[Share]:
        return [
            Share(
                kind, sum(each.numel() for each in weights), self._ways(kind), cast_bytes(weights)
            )
            for kind, weights in self.buckets.items()
        ]

    @cached_property
    def matrices(self) -> list[Share]:
        return [share for share in self.shares if not share.kind.is_pooled]

    @cached_property
    def expert_flops(self) -> int:
        """The part of `flops` that is done by a token's chosen experts."""
        return sum(flops_of(each, 1) for each in self._declaring if isinstance(each, Experts))

    @cached_property
    def cached_columns(self) -> int:
        return sum(module.cached_columns() for module in self._declaring)

    @cached_property
    def merged_elements(self) -> list[int]:
        return [module.merged_elements() for module in self._declaring]

    def recomputed_flops(self, seq_length: int) -> int:
        return sum(module.recomputed_flops(seq_length) for module in self._declaring)

    def collectives(self, load: Load) -> list[Collective]:
        return [each for module in self._declaring for each in module.collectives(load)]

    def _ways(self, kind: BucketKind) -> int:
        axes = {"ep", "etp"} if "edp" in kind.partial else {"tp"}
        sharded = axes.difference(kind.partial, kind.replicated)
        return math.prod(getattr(self._context.groups, axis).size for axis in sharded)

    def _footprint(self, load: Load, traces: bool) -> Footprint:
        """The last layer runs forward and backward at once, on a few tokens at a time."""
        if self.spec is not self._model.layers[-1]:
            return self._stated(load, traces)
        at_once = self._tokens_at_once(load)
        length = at_once * self._context.groups.cp.size
        chunk = load._replace(tokens=at_once, seq_length=length) if at_once < load.tokens else load
        _, forward, backward, *_ = self._stated(chunk._replace(splits_backward=False), traces)
        whole = load.tokens * self._model.hidden_size * load.residual_element_size
        gathered = whole * self._context.residual.split
        earlier = whole - whole * chunk.tokens // load.tokens
        return Footprint(0, gathered + forward, gathered + max(backward + earlier, 2 * whole))

    def _tokens_at_once(self, load: Load) -> int:
        """A head of ours that needs whole rows keeps its targets' logits only for backward."""
        chunk = TOKENS_AT_ONCE["cpu" if self._context.for_cpu else "cuda"]
        if not (self.is_built_in and isinstance(self._module, Head)):
            return chunk if self.spec.tokenwise else load.tokens
        targets = math.ceil(load.target_share * load.tokens)
        return targets if load.trains and not self.spec.tokenwise else min(targets, chunk)

    def _stated(self, load: Load, traces: bool) -> Footprint:
        """What our own layers declare, and what a trace finds of any other."""
        if not (self.is_built_in or traces):
            return Footprint()
        if not self.is_built_in:
            try:
                return traced_footprint(self._model, self._index, self._context, load)
            except Exception as error:  # It may branch on values, which the meta device lacks.
                self.trace_failure = first_line(error)
        return self.fp8.with_weight_gradients(footprint_of(self._module, load), load)


def once_each(shares: Iterable[Share]) -> list[Share]:
    """A tied weight is one tensor, however many of a rank's layers use it."""
    by_name = {share.kind.tied_name or place: share for place, share in enumerate(shares)}
    return list(by_name.values())


def counted_shares(layers: Iterable[Layer]) -> Counter[Share]:
    """Like `once_each` of all their shares, but as quick for many alike layers as for one."""
    counts: Counter[Share] = Counter()
    for layer, count in Counter(layers).items():
        for share in layer.shares:
            counts[share] = 1 if share.kind.tied_name else counts[share] + count
    return counts
