"""The two residual branches of a block: self-attention and the MLP."""

from functools import partial

import torch
from torch import Tensor

from megatron import kernels
from megatron.model.batch import MicroBatch
from megatron.model.context import LayerContext
from megatron.model.core_attention import CoreAttention
from megatron.model.linear import ColumnParallelLinear, RowParallelLinear
from megatron.model.module import Footprint, Load, MegatronModule
from megatron.model.norm import Norm, WideNorm
from megatron.model.recompute import recompute_output


class Attention(MegatronModule):
    """Self-attention with one fused projection of queries, keys and values."""

    flags = "qk_layernorm wide_qk_layernorm add_qkv_bias"

    def __init__(self, context: LayerContext) -> None:
        super().__init__()
        config = context.config
        hidden, size, groups = config.hidden_size, config.head_size, config.query_groups
        parts = config.num_attention_heads // groups * size, size, size
        self.qkv = ColumnParallelLinear(
            hidden, groups * sum(parts), context, bias=config.has_qkv_bias, parts=parts
        )
        self.q_norm, self.k_norm = (_qk_norm(context, groups * rows) for rows in parts[:2])
        self.core = CoreAttention(context)
        self.output = RowParallelLinear(
            groups * parts[0], hidden, context, bias=not config.disable_bias_linear
        )

    def forward(self, x: Tensor, batch: MicroBatch, *, add_bias: bool = True) -> Tensor:
        return self.output(self.core.fused(self._normed(self.qkv(x)), batch), add_bias=add_bias)

    def _normed(self, qkv: Tensor) -> Tensor:
        if self.q_norm is None or self.k_norm is None:
            return qkv
        groups, sharing, size, _ = self.core.heads
        query, key, value = qkv.unflatten(2, (groups, -1, size)).split([sharing, 1, 1], 3)
        query, key = (
            norm(x.reshape(*x.shape[:2], -1, len(norm.weight)))[0].view(x.shape)
            for norm, x in ((self.q_norm, query), (self.k_norm, key))
        )
        return torch.cat([query, key, value], 3).flatten(2)

    @property
    def output_bias(self) -> Tensor | None:
        return self.output.bias

    def footprint(self, load: Load) -> Footprint:
        before = self.qkv.footprint(load)
        if self.q_norm is not None:  # The norms keep copies of the queries and keys.
            groups, sharing, size, _ = self.core.heads
            qk, qkv = (load.columns(groups * (sharing + more) * size) for more in (1, 2))
            before = before.then(Footprint(qk, 2 * qkv + qk, 2 * qkv + qk))
        return before.then(self.core.footprint(load)).then(self.output.footprint(load))


def _qk_norm(context: LayerContext, columns: int) -> Norm | None:
    if (config := context.config).wide_qk_layernorm:
        return WideNorm.of(context, columns)
    return Norm.of(context, config.head_size, partial=True) if config.qk_layernorm else None


class Mlp(MegatronModule):
    """Two linear layers round an activation. If gated, the first's rows alternate gate and up."""

    flags = "activation squared_relu glu_activation no_bias_gelu_fusion openai_gelu"

    def __init__(self, context: LayerContext) -> None:
        super().__init__()
        config = context.config
        hidden, width, bias = config.hidden_size, config.ffn_size, not config.disable_bias_linear
        self.activation = kernels.Activation(config.nonlinearity, gated=config.gate is not None)
        self.recomputes, parts = context.recomputes_linear_inputs, (1, 1) if config.gate else (1,)
        self.up = ColumnParallelLinear(hidden, len(parts) * width, context, bias=bias, parts=parts)
        self.down = RowParallelLinear(width, hidden, context, bias=bias)

    def forward(self, x: Tensor, batch: MicroBatch, *, add_bias: bool = True) -> Tensor:
        up = self.up
        activate = partial(kernels.bias_activation, up(x, add_bias=False), up.bias, self.activation)
        with recompute_output(activated := activate(), activate, self.recomputes):
            return self.down(activated, add_bias=add_bias)

    @property
    def output_bias(self) -> Tensor | None:
        return self.down.bias

    def footprint(self, load: Load) -> Footprint:
        up, activated = load.columns(len(self.up.weight)), load.columns(self.down.weight.shape[1])
        activation = Footprint(up, up + activated, 2 * up + activated)
        down = self.down.footprint(load).recomputing(activated * self.recomputes)
        return self.up.footprint(load).then(activation).then(down)
