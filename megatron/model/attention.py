"""Causal self-attention, with whole query groups on each tensor-parallel rank."""

import torch
from torch import Tensor, nn

from megatron import kernels
from megatron.config.model import ModelConfig
from megatron.model.batch import MicroBatch
from megatron.model.spec import LayerContext
from megatron.parallel.linear import ColumnParallelLinear, RowParallelLinear


class Attention(nn.Module):
    """The fused projection's rows run group by group: its query heads, its key, its value."""

    slopes: Tensor | None

    def __init__(self, config: ModelConfig, context: LayerContext) -> None:
        super().__init__()
        heads, hidden = config.num_attention_heads, config.hidden_size
        own = context.tp_group.share(heads)
        self.layer, self.first_head, self.scale = context.name, own.start, config.head_size**-0.5
        self.heads = attention_heads(config, context.tp_group.size)
        self.backend = context.compute.attention_backend
        self.recomputes = context.compute.recompute_attention
        self.qkv = ColumnParallelLinear(
            hidden,
            (heads + 2 * config.query_groups) * config.head_size,
            context.stream,
            std=config.init_method_std,
            bias=config.has_qkv_bias,
        )
        self.output = RowParallelLinear(
            heads * config.head_size,
            hidden,
            context.stream,
            std=config.output_std,
            bias=not config.disable_bias_linear,
        )
        self.dropout = context.dropout("attention", config.attention_dropout)
        slopes = None
        if config.positions == "alibi":
            slopes = torch.tensor(alibi_slopes(heads)[own.start : own.stop])
        self.register_buffer("slopes", slopes, persistent=False)

    def forward(self, x: Tensor, batch: MicroBatch) -> Tensor:
        """The output's bias is left for the block to fuse."""
        dropout = self.dropout.draw(batch, self.training)
        scores = kernels.AttentionOptions(
            self.scale, dropout, self.first_head, batch.document_start, self.slopes, batch.documents
        )
        qkv = self.qkv(x)
        if batch.cache:
            mixed = batch.cache.attend(self.layer, qkv, self.heads, scores, self.backend)
        else:
            mixed = kernels.self_attention(qkv, self.heads, scores, self.backend, self.recomputes)
        del qkv  # If its heads were unpacked, nothing needs it any more.
        return self.output(mixed)


def attention_heads(config: ModelConfig, tensor_parallel_size: int) -> kernels.Heads:
    """One tensor-parallel rank's."""
    rotary = kernels.Rotary(config.rotary_channels, config.rotary_base, config.rotary_stretch)
    return kernels.Heads(
        config.query_groups // tensor_parallel_size,
        config.num_attention_heads // config.query_groups,
        config.head_size,
        rotary if rotary.channels else None,
    )


def alibi_slopes(heads: int) -> list[float]:
    """Press et al. (2021): a geometric series, filled up from the next finer one."""
    power = 1 << (heads.bit_length() - 1)
    slopes = [2 ** (-8 * k / power) for k in range(1, power + 1)]
    return slopes + [2 ** (-4 * k / power) for k in range(1, 2 * (heads - power), 2)]
