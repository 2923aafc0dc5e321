"""Gives one engine the choices of another's routers, so that their gradients can be compared.

Top k is discontinuous. Rounding flips a near tie, and the token then meets other weights. So the
layout takes the choices of one process, and its own are judged apart: rounding flips only near
ties, and only some of those.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from megatron.config.errors import UserError
from megatron.engine.engine import Engine
from megatron.model.batch import MicroBatch
from megatron.model.context import LayerContext
from megatron.model.router import Router
from megatron.parallel.context import own_positions

#: As multiples of the gradients' tolerance: the gap of a near tie, and the widest that may flip.
#: The tolerance bounds a mean over tokens, and one token in millions is many times further off.
_NEAR_TIE, _WIDEST_FLIP = 0.2, 4
#: In a small batch, chance may flip a few choices where there is no near tie.
_FLIPS_BY_CHANCE = 3

Choose = Callable[[Tensor, MicroBatch], Tensor]


class Choices(NamedTuple):
    """What a router chose for a global batch."""

    #: int32: [sample, position, choice].
    experts: Tensor
    #: [sample, position, 1]: how far each choice was from a tie, over the range of the scores.
    gaps: Tensor


class Flips(NamedTuple):
    """How a router's own choices differ from those that it was given."""

    choices: int
    flipped: int
    near_ties: int
    widest_gap: float

    @classmethod
    def of_all(cls, parts: Sequence["Flips"]) -> "Flips":
        choices, flipped, near_ties, gaps = zip(*parts, strict=True)
        return cls(sum(choices), sum(flipped), sum(near_ties), max(gaps))

    def judge(self, name: str, tolerance: float) -> None:
        if self.widest_gap > _WIDEST_FLIP * tolerance:
            fault = f"one at a gap of {self.widest_gap:.1e} of the scores' range"
        elif self.flipped > self.near_ties + _FLIPS_BY_CHANCE:
            fault = f"but only {self.near_ties} are near a tie"
        else:
            return
        raise UserError(
            f"{name} chooses other experts than in one process for {self.flipped} of "
            f"{self.choices} tokens, {fault}. Rounding cannot explain that. Do not train on this "
            "layout."
        )


class RouteRecorder:
    """Keeps the choices of an engine that runs alone, without recomputation or CUDA graphs."""

    def __init__(self, engine: Engine) -> None:
        self._kept: dict[str, list[Choices]] = {}
        for name, router, context in _routers(engine):
            choose, wish = router.choose, router.balancer.choose
            groups = context.config.expert_groups
            _steer(
                router,
                partial(self._keep, name, choose, router.expert_bias, groups),
                partial(self._keep, f"{name}.balancer", wish, None, None),
            )

    def take(self) -> dict[str, Choices]:
        """The choices since the last call, on the host."""
        kept, self._kept = self._kept, {}
        return {n: Choices(*map(torch.cat, zip(*own, strict=True))) for n, own in kept.items()}

    def _keep(
        self,
        name: str,
        choose: Choose,
        bias: Tensor | None,
        groups: tuple[int, int] | None,
        scores: Tensor,
        batch: MicroBatch,
    ) -> Tensor:
        experts = choose(scores, batch)
        gaps = gaps_to_a_tie(scores if bias is None else scores + bias, experts.shape[-1], groups)
        ranges = scores.amax(-1, keepdim=True) - scores.amin(-1, keepdim=True)
        gaps /= ranges.maximum(ranges.mean()).clamp(min=torch.finfo(scores.dtype).tiny)
        self._kept.setdefault(name, []).append(Choices(experts.int().cpu(), gaps.cpu()))
        return experts


class RouteReplayer:
    """Makes an engine's routers return the choices that they are given."""

    def __init__(self, engine: Engine) -> None:
        self._scripts: dict[str, _Script] = {}
        for name, router, context in _routers(engine):
            own = _Script(engine, context, router.choose)
            wishes = _Script(engine, context, router.balancer.choose)
            self._scripts |= {name: own, f"{name}.balancer": wishes}
            _steer(router, own, wishes)

    def give(self, name: str, choices: Choices, batches: Sequence[MicroBatch]) -> None:
        """Keeps the part of a global batch's choices that this rank needs for its `batches`."""
        if name in self._scripts:
            self._scripts[name].load(choices, batches)

    def flips(self, tolerance: float) -> dict[str, Flips]:
        """Those of this rank's tokens, in the last global batch."""
        used = {name: script for name, script in self._scripts.items() if len(script.gaps)}
        return {name: script.flips(_NEAR_TIE * tolerance) for name, script in used.items()}


class _Script:
    """Stands in for a `choose`. It works on the device alone, so a CUDA graph can hold it.

    Each micro-batch has a slot. Recomputation and the graphs' trials thus count nothing twice.
    """

    def __init__(self, engine: Engine, context: LayerContext, choose: Choose) -> None:
        self._context, self._choose, self._replicas = context, choose, engine.world.dp_group
        self._most_slots = engine.spec.config.batch.micro_batches(self._replicas.size)
        self._first_sample = torch.zeros((), dtype=torch.int64, device=context.device)
        self._experts = self._flipped = self.gaps = torch.empty(0)

    def load(self, choices: Choices, batches: Sequence[MicroBatch]) -> None:
        experts, self.gaps = (self._own(each, len(batches)) for each in choices)
        if experts.shape[1:] != self._experts.shape[1:] or len(experts) > len(self._experts):
            shape = max(len(experts), self._most_slots), *experts.shape[1:]
            self._experts = experts.new_zeros(shape, device=self._context.device)
            self._flipped = self._experts.new_zeros((*shape[:-1], 1), dtype=torch.bool)
        self._experts[: len(experts)] = experts
        self._first_sample.fill_(batches[0].first_sample)

    def __call__(self, scores: Tensor, batch: MicroBatch) -> Tensor:
        stride = len(scores) * self._replicas.size
        slot = (batch.first_sample_on_device - self._first_sample).view(1) // stride
        slot %= len(self._experts)  # A graph is captured with a sample that does not exist.
        given, own = self._experts.index_select(0, slot).long(), self._choose(scores, batch)
        is_given = (own.unsqueeze(-1) == given.unsqueeze(-2)).any(-1)
        self._flipped.index_copy_(0, slot, ~is_given.all(-1, keepdim=True))
        return given[0]

    def flips(self, near_tie: float) -> Flips:
        gaps, residual = self.gaps, self._context.residual
        flipped = self._flipped[: len(gaps)].cpu()
        counts = gaps.numel(), int(flipped.sum()), int((gaps <= near_tie).sum())
        if not residual.split and residual.group.rank:  # The first TP rank has the same tokens.
            counts = 0, 0, 0
        return Flips(*counts, float(gaps.where(flipped, 0).max()))

    def _own(self, whole: Tensor, micro_batches: int) -> Tensor:
        """From [sample, position, ...] to this rank's [micro-batch, sample, position, ...]."""
        if (cp_group := self._context.groups.cp).size > 1:
            whole = own_positions(whole, cp_group)
        own = whole.unflatten(0, (micro_batches, self._replicas.size, -1))[:, self._replicas.rank]
        return torch.stack([self._context.residual.from_whole(each) for each in own])


def gaps_to_a_tie(scores: Tensor, count: int, groups: tuple[int, int] | None) -> Tensor:
    """By how much the last expert or group that is chosen beats the next: [..., 1]."""
    if groups is None:
        return _lead(scores, count)
    grouped, allowed = scores.unflatten(-1, (groups[0], -1)), groups[1]
    merits = grouped.topk(count // allowed).values.mean(-1)
    best = merits.topk(allowed).indices.unsqueeze(-1)
    return _lead(merits, allowed).minimum(
        _lead(grouped.take_along_dim(best, -2).flatten(-2), count)
    )


def _lead(scores: Tensor, count: int) -> Tensor:
    if count == scores.shape[-1]:
        return torch.full_like(scores[..., :1], torch.inf)
    return -scores.topk(count + 1).values[..., -2:].diff()


def _routers(engine: Engine) -> Iterator[tuple[str, Router, LayerContext]]:
    for layer in engine.layers:
        for name, module in layer.module.named_modules(prefix=layer.spec.name):
            if isinstance(module, Router):
                yield name, module, layer.context


def _steer(router: Router, choose: Choose, choose_for_balancing: Choose) -> None:
    vars(router)["choose"], vars(router.balancer)["choose"] = choose, choose_for_balancing
