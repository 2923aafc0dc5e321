"""Causal self-attention, with whole query groups on each tensor-parallel rank."""

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from megatron import kernels
from megatron.config.model import ModelConfig
from megatron.model.batch import MicroBatch
from megatron.model.cache import KVCache
from megatron.model.spec import LayerContext
from megatron.parallel.linear import ColumnParallelLinear, RowParallelLinear


class Attention(nn.Module):
    """The fused projection's rows run group by group: its query heads, its key, its value."""

    slopes: Tensor | None

    def __init__(self, config: ModelConfig, context: LayerContext) -> None:
        super().__init__()
        self.config, self.compute, self.layer = config, context.compute, context.name
        heads, hidden = config.num_attention_heads, config.hidden_size
        self.heads = context.tensor.share(heads)
        self.queries_per_group = heads // config.query_groups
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
            slopes = torch.tensor(alibi_slopes(heads)[self.heads.start : self.heads.stop])
        self.register_buffer("slopes", slopes, persistent=False)

    def forward(self, x: Tensor, batch: MicroBatch) -> Tensor:
        """The output's bias is left for the block to fuse."""
        qkv = self.qkv(x)
        if self.compute.recompute_attention and torch.is_grad_enabled():
            mixed = checkpoint(self._mix, qkv, batch, use_reentrant=False, preserve_rng_state=False)
        else:
            mixed = self._mix(qkv, batch)
        return self.output(mixed)

    def _mix(self, qkv: Tensor, batch: MicroBatch) -> Tensor:
        config, queries = self.config, self.queries_per_group
        grouped = qkv.unflatten(-1, (-1, queries + 2, config.head_size))  # [b, s, group, q+2, d]
        query, key, value = (x.flatten(2, 3) for x in grouped.split([queries, 1, 1], dim=3))
        if config.rotary_channels:
            tables = self._rotary_tables(qkv, batch.cache)
            query, key = kernels.rotary(query, *tables), kernels.rotary(key, *tables)
        if batch.cache:
            key, value = batch.cache.extend(self.layer, key, value)
        scores = kernels.Scores(
            scale=config.head_size**-0.5,
            dropout=self.dropout.draw(batch, self.training),
            first_head=self.heads.start,
            document_start=batch.document_start,
            alibi_slopes=self.slopes,
        )
        mixed = kernels.attention(query, key, value, scores, self.compute.attention_backend)
        return mixed.flatten(2)  # [b, s, head * d]

    def _rotary_tables(self, x: Tensor, cache: KVCache | None) -> list[Tensor]:
        config, length = self.config, x.shape[1]
        start, size = (cache.length, cache.room_for(length)) if cache else (0, length)
        tables = kernels.rotary_tables(
            size, config.rotary_channels, config.rotary_base, x.device, config.rotary_stretch
        )
        return [table[start : start + length] for table in tables]


def alibi_slopes(heads: int) -> list[float]:
    """Press et al. (2021): a geometric series, filled up from the next finer one."""
    power = 1 << (heads.bit_length() - 1)
    slopes = [2 ** (-8 * k / power) for k in range(1, power + 1)]
    return slopes + [2 ** (-4 * k / power) for k in range(1, 2 * (heads - power), 2)]
