"""Catches a user's weight that is declared as replicated, but used on one TP rank's columns.

Each rank then has only a term of its gradient, and the copies would drift apart without an error.
"""

from collections.abc import Sequence

import torch

from megatron.config.errors import UserError
from megatron.optim.model_state import ModelState
from megatron.parallel.group import Group
from megatron.parallel.placement import REPLICATED
from megatron.pipeline.segment import BuiltLayer

_VALUES_COMPARED = 1024
#: Relative. Ranks that see the same inputs differ by no more than the order of atomic sums.
_TOLERANCE = 0.02


class GradientCheck:
    """Compares each such weight's gradient over the TP ranks, until it has once been nonzero."""

    def __init__(self, layers: Sequence[BuiltLayer], state: ModelState, tp_group: Group) -> None:
        self._group = tp_group
        suspects = {
            weight.global_name
            for layer in layers
            if tp_group.size > 1 and not layer.is_built_in
            if any(weight.placement.is_sharded for weight in layer.weights)
            for weight in layer.weights
            if weight.placement.axes.tp == REPLICATED and weight.requires_grad
        }
        self._unchecked = [
            (shard.name, shard.values.view(-1)[:: 1 + shard.box.volume // _VALUES_COMPARED])
            for bucket in state.buckets
            if suspects and bucket.kind.trainable
            for shard in bucket.owned_shards(bucket.owned_grads)
            if shard.name in suspects
        ]

    def __call__(self) -> None:
        if not self._unchecked:
            return
        own = torch.cat([values.float() for _, values in self._unchecked])
        of_weights = self._group.stack(own).cpu().split([len(v) for _, v in self._unchecked], dim=1)
        for (name, _), of_ranks in zip(self._unchecked, of_weights, strict=True):
            if (of_ranks - of_ranks[0]).norm() > _TOLERANCE * of_ranks.norm():
                raise UserError(
                    f"the gradient of {name} differs between the TP ranks, so it acts on their own "
                    "heads or columns. Declare it with context.weight(..., partial=True), which "
                    "sums their gradients."
                )
        pairs = zip(self._unchecked, of_weights, strict=True)
        self._unchecked = [each for each, seen in pairs if not 0 < seen.norm() < torch.inf]
