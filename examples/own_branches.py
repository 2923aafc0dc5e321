"""Gated attention, a sparse MLP with an auxiliary loss and a metric, and the Lion optimizer.

Give the first flag to any command that runs the model, and the second to any that trains it:

    --customize examples/own_branches.py:customize
    --param-groups examples/own_branches.py:PARAM_GROUPS
"""

import torch
from torch import Tensor, nn

import megatron
from megatron import ColumnParallelLinear, LayerContext, MicroBatch, RowParallelLinear


class GatedAttention(nn.Module):
    """Attention whose heads pass through a gate. All heads share one bias of that gate."""

    def __init__(self, context: LayerContext) -> None:
        super().__init__()
        config = context.config
        hidden, size = config.hidden_size, config.head_size
        queries, keys = config.num_attention_heads * size, config.query_groups * size
        self.query, self.key, self.value, self.gate = (
            ColumnParallelLinear(hidden, width, context, bias=False)
            for width in (queries, keys, keys, queries)
        )
        # Each TP rank applies it to its own heads, so each has only a part of its gradient.
        self.gate_bias = context.weight(size, role="vector", partial=True, mean=1.0)
        self.core = megatron.CoreAttention(context)
        self.output = RowParallelLinear(queries, hidden, context)

    def forward(self, x: Tensor, batch: MicroBatch) -> Tensor:
        mixed = self.core(self.query(x), self.key(x), self.value(x), batch)
        gate = self.gate(x).unflatten(-1, (-1, len(self.gate_bias))) + self.gate_bias
        return self.output(mixed * gate.flatten(-2).sigmoid())


class SparseMlp(nn.Module):
    """Squared ReLU, with an L1 loss that turns its units off."""

    def __init__(self, context: LayerContext) -> None:
        super().__init__()
        hidden, self.width = context.config.hidden_size, context.config.ffn_size
        self.up = ColumnParallelLinear(hidden, self.width, context)
        self.down = RowParallelLinear(self.width, hidden, context)
        # Each TP rank has only its own units, so the ranks' values add up.
        self.l1 = context.auxiliary_loss("mlp_l1", weight=0.1, partial=True)
        self.active = context.metric("active_units", partial=True)

    def forward(self, x: Tensor, batch: MicroBatch) -> Tensor:
        units = self.up(x).relu()
        self.l1(units.sum(-1, dtype=torch.float32) / self.width, batch)
        self.active((units > 0).sum(-1) / self.width, batch)
        return self.down(units.square())


class Lion(megatron.UpdateRule):
    """Steps by the sign of the smoothed gradient (Chen et al., 2023)."""

    state = ("momentum",)

    def update(
        self, weights: Tensor, grad: Tensor, state: list[Tensor], step: megatron.UpdateStep
    ) -> None:
        (momentum,) = state
        weights.mul_(1 - step.lr * step.weight_decay)
        weights.sub_(momentum.lerp(grad, 0.1).sign_(), alpha=step.lr)
        momentum.lerp_(grad, 0.01)


def customize(gpt: megatron.PipeModel) -> megatron.PipeModel:
    return gpt.with_blocks(attention=GatedAttention, mlp=SparseMlp, tokenwise=True)


#: The blocks' matrices get Lion. Embeddings and vectors keep the AdamW of the flags.
PARAM_GROUPS = {"matrix": megatron.ParamGroup(Lion(), lr_factor=0.3, weight_decay=0.1)}
