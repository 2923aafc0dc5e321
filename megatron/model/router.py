"""The router of a mixture of experts: which experts a token goes to, and with which weights.

The choice is discontinuous, so it is made in float32, and ties go to the lower index.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron import kernels
from megatron.kernels.philox import hidden_jitter
from megatron.model.balancing import Balancer
from megatron.model.batch import MicroBatch
from megatron.model.context import LayerContext
from megatron.model.module import Footprint, Load, MegatronModule

#: Megatron's, for scores that all underflow.
_TINY = 1e-20


class Routes(NamedTuple):
    """Each token's experts and their float32 weights: [sample, position, choice]."""

    choices: Tensor
    weights: Tensor


class Router(MegatronModule):
    """Scores the experts for the tokens that a rank holds, and chooses the best."""

    #: float32: added to the scores for the choice alone (Wang et al., 2024).
    expert_bias: Tensor | None

    def __init__(self, context: LayerContext) -> None:
        super().__init__()
        self._config = config = context.config
        experts, hidden, std = config.experts, config.hidden_size, config.init_method_std
        self.weight = context.weight(experts, hidden, role="router", std=std)
        self.bias = None if config.disable_bias_linear else context.weight(experts, role="vector")
        has_bias = config.moe_router_enable_expert_bias
        self.register_buffer("expert_bias", torch.zeros(experts) if has_bias else None)
        self.balancer = Balancer(context, self._move_bias if has_bias else None)
        self._residual = context.residual
        self._jitter = context.dropout("router", config.moe_input_jitter_eps or 0)

    def forward(self, x: Tensor, batch: MicroBatch) -> Routes:
        config, function = self._config, self._config.moe_router_score_function
        if site := self._jitter.draw(batch, self.training):
            x = (x * hidden_jitter(site, x)).to(x.dtype)
        logits = kernels.router_logits(x, self.weight, self.bias)
        if function == "softmax":
            scores = logits.softmax(-1) if config.moe_router_pre_softmax else logits
        else:
            scores = logits.sigmoid() if function == "sigmoid" else F.softplus(logits).sqrt()
        choices = self.choose(scores.detach(), batch)
        weights = scores.gather(-1, choices)
        if scores is logits:
            weights = weights.softmax(-1)
        elif function != "softmax" and config.moe_router_topk > 1:
            weights = _normalized(weights)
        if factor := config.moe_router_topk_scaling_factor:
            weights = weights * factor

        def probabilities() -> Tensor:
            if function != "softmax":
                return _normalized(scores)
            return logits.softmax(-1) if scores is logits else scores

        self.balancer(logits, probabilities, choices, batch)
        return Routes(choices, weights)

    def choose(self, scores: Tensor, batch: MicroBatch) -> Tensor:
        count, top_k = self._config.moe_router_topk, kernels.backend(scores).top_k
        if self.expert_bias is not None:
            scores = scores + self.expert_bias
        if limit := self._config.expert_groups:
            groups, allowed = scores.unflatten(-1, (limit[0], -1)), limit[1]
            merits = groups.gather(-1, top_k(groups, count // allowed)).sum(-1)
            barred = torch.full_like(merits, -torch.inf).scatter_(-1, top_k(merits, allowed), 0)
            scores = (groups + barred.unsqueeze(-1)).flatten(-2)
        return top_k(scores, count)

    def footprint(self, load: Load) -> Footprint:
        tokens = self._residual.held_length(load.tokens)
        x, scores = tokens * self.weight.shape[1] * load.element_size, 4 * tokens * len(self.weight)
        # Beside the scores, a balancing loss keeps its probabilities or each token's shares.
        config = self._config
        is_late = (
            config.moe_router_score_function == "softmax" and not config.moe_router_pre_softmax
        )
        more = bool(config.balancing if is_late else config.moe_z_loss_coeff)
        kept = x + scores * (1 + more + len(config.balancing.keys() - {"global_aux_loss"}))
        if config.moe_input_jitter_eps and load.trains:
            kept += 4 * tokens * config.hidden_size
        return Footprint(kept, x + 4 * scores, kept + 2 * x + 2 * scores)

    def _move_bias(self, counts: Tensor) -> None:
        if self.weight.requires_grad and self.expert_bias is not None:
            step = (counts.mean() - counts).sign().float()
            self.expert_bias.add_(step, alpha=self._config.moe_router_bias_update_rate)


def _normalized(scores: Tensor) -> Tensor:
    return scores / (scores.sum(-1, keepdim=True) + _TINY)
