"""Fused operations. Each is one differentiable function that calls its device's backend."""

from megatron.kernels.activation import bias_activation
from megatron.kernels.attention.function import attend, self_attention, split_heads
from megatron.kernels.attention.library import documents_of
from megatron.kernels.dispatch import backend
from megatron.kernels.dropout import bias_dropout_add
from megatron.kernels.experts import grouped_linear, permute, router_logits, unpermute
from megatron.kernels.heap import keep_freed_memory
from megatron.kernels.norm import bias_dropout_add_norm, norm_and_skip
from megatron.kernels.philox import Dropout, random_key
from megatron.kernels.qk_norm import norm_queries_and_keys
from megatron.kernels.rotary import rotary_tables
from megatron.kernels.specs import (
    Activation,
    AdamStep,
    AttentionOptions,
    Documents,
    Heads,
    QKNorm,
    Rotary,
)

__all__ = [
    "Activation",
    "AdamStep",
    "AttentionOptions",
    "Documents",
    "Dropout",
    "Heads",
    "QKNorm",
    "Rotary",
    "attend",
    "backend",
    "bias_activation",
    "bias_dropout_add",
    "bias_dropout_add_norm",
    "documents_of",
    "grouped_linear",
    "keep_freed_memory",
    "norm_and_skip",
    "norm_queries_and_keys",
    "permute",
    "random_key",
    "rotary_tables",
    "router_logits",
    "self_attention",
    "split_heads",
    "unpermute",
]
