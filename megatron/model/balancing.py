"""What keeps a layer's experts evenly used, in forms that no layout changes.

A balancing loss (Fedus et al., 2021) is E x the sum over the experts of f x P. P is an expert's
mean probability, and f its share of the choices, without a gradient. Given f it is a mean over
tokens, so each rank adds its own. Megatron takes f over a micro-batch, which differs between
layouts. Here f is that of a few consecutive samples, or of the last step's global batch.

A token whose loss is masked counts for nothing, so neither does padding.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from megatron import kernels
from megatron.config.topology import Axis
from megatron.model.batch import MicroBatch
from megatron.model.context import LayerContext
from megatron.model.module import Collective, Load, MegatronModule
from megatron.parallel.group import Group

_LOG_NAMES = {
    "aux_loss": "load_balancing_loss",
    "seq_aux_loss": "seq_load_balancing_loss",
    "global_aux_loss": "global_load_balancing_loss",
}


def busiest_load(layers: list[list[float]]) -> float:
    """The most tokens that any expert got, over an even share."""
    return max(max(counts) * len(counts) / sum(counts) for counts in layers)


def idle_experts(layers: list[list[float]]) -> float:
    return sum(counts.count(0) for counts in layers)


class Balancer(MegatronModule):
    """Counts a router's choices, and adds its balancing losses and its z-loss."""

    #: Each expert's share of the last step's choices, for global_aux_loss.
    shares: Tensor | None

    def __init__(self, context: LayerContext, on_loads: Callable[[Tensor], None] | None) -> None:
        """After each update, `on_loads` is given how many tokens each expert got in that step."""
        super().__init__()
        config, self._context = context.config, context
        self._experts, self._set_size = config.experts, config.moe_aux_loss_samples
        self._is_steered = bool(config.moe_router_enable_expert_bias or config.expert_groups)
        self._losses = {
            kind: context.auxiliary_loss(_LOG_NAMES[kind], factor)
            for kind, factor in config.balancing.items()
        }
        z_factor = config.moe_z_loss_coeff
        self._z_loss = context.auxiliary_loss("z_loss", z_factor) if z_factor else None
        summaries = {"max_expert_load": busiest_load, "idle_experts": idle_experts}
        self._loads = context.tally("loads", self._experts, on_loads, summaries)
        #: The ranks that each hold some of a sample's tokens, if its counts are needed.
        self._sharers: dict[Axis, Group] = {}
        if self._losses.keys() - {"global_aux_loss"}:
            if context.residual.split:
                self._sharers["tp"] = context.tp_group
            if context.groups.cp.size > 1:
                self._sharers["cp"] = context.groups.cp
        self.register_buffer("shares", None)
        if "global_aux_loss" in self._losses:
            self.shares = torch.full((self._experts,), 1 / self._experts)
            self._wishes = context.tally("wishes", self._experts, self._keep_shares)

    def forward(
        self,
        logits: Tensor,
        probabilities: Callable[[], Tensor],
        choices: Tensor,
        batch: MicroBatch,
    ) -> None:
        table = self._context.metrics
        if not table.is_recording and table.losses is None:
            return
        residual, (rows, length) = self._context.residual, batch.tokens.shape
        mask = residual.from_whole(batch.loss_mask.unsqueeze(2))
        samples = torch.arange(rows, device=mask.device).view(rows, 1, 1)
        samples = residual.from_whole(samples.expand(rows, length, 1))

        def count(chosen: Tensor) -> Tensor:
            """[sample, expert]. Sums of whole numbers are exact in any order."""
            bins, ones = (samples * self._experts + chosen).flatten(), mask.expand_as(chosen)
            counts = mask.new_zeros(rows * self._experts).scatter_add_(0, bins, ones.flatten())
            return counts.view(rows, -1)

        self._loads(counts := count(choices))
        if self._z_loss:
            self._z_loss(logits.logsumexp(-1).square(), batch)
        if not self._losses:
            return
        odds = probabilities()
        if self._is_steered:
            counts = count(self.choose(odds.detach(), batch))
        if self.shares is not None:
            self._wishes(counts)
        for group in self._sharers.values():
            group.all_reduce(counts)
        for kind, loss in self._losses.items():
            shares = self._shares(kind, counts, samples.squeeze(2))
            loss((odds * shares).sum(-1) * self._experts, batch)

    def choose(self, odds: Tensor, batch: MicroBatch) -> Tensor:
        """What the tokens would choose without the bias and the groups, which the losses count."""
        return kernels.backend(odds).top_k(odds, self._context.config.moe_router_topk)

    def collectives(self, load: Load) -> Iterator[Collective]:
        rows = max(1, load.tokens * self._context.groups.cp.size // load.seq_length)
        for axis in self._sharers:
            yield Collective("F", "all-reduce", axis, 4 * rows * self._experts)

    def _shares(self, kind: str, counts: Tensor, samples: Tensor) -> Tensor:
        """The f of each token."""
        if kind == "global_aux_loss":
            assert self.shares is not None
            return self.shares
        if kind == "aux_loss" and self._set_size > 1:
            counts = counts.unflatten(0, (-1, self._set_size)).sum(1)
            samples = samples // self._set_size
        return (counts / counts.sum(1, keepdim=True).clamp(min=1))[samples]

    def _keep_shares(self, counts: Tensor) -> None:
        assert self.shares is not None
        self.shares.copy_(torch.where(counts.any(), counts / counts.sum(), self.shares))
