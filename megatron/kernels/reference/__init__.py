"""The reference: every kernel in plain PyTorch, which the C++ and Triton backends must match.

Tensors are contiguous unless noted, and maths is in float32 whatever their dtype. An argument named
`*_sum` is a float32 gradient buffer that the kernel adds to. Results repeat bit for bit, or
weights replicated over tensor-parallel ranks would drift apart.
"""

from megatron.kernels.reference.activation import activation_backward, activation_forward
from megatron.kernels.reference.column_sums import add_column_sums
from megatron.kernels.reference.cross_entropy import cross_entropy_backward, log_sum_exp
from megatron.kernels.reference.decode_attention import decode_attention
from megatron.kernels.reference.dropout import dropout_add_backward, dropout_add_forward
from megatron.kernels.reference.embedding import add_rows
from megatron.kernels.reference.experts import (
    add_grouped_column_sums,
    add_grouped_weight_gradient,
    grouped_matmul,
    grouped_project,
    sort_by_expert,
    spread_rows,
    sum_rows,
    sum_rows_backward,
    top_k,
)
from megatron.kernels.reference.fp8 import (
    activation_backward_and_cast,
    activation_forward_and_cast,
    add_products,
    cast_rows,
    cast_weights,
    dropout_add_norm_backward_and_cast,
    dropout_add_norm_forward_and_cast,
    norm_forward_and_cast,
    scaled_matmul,
    transpose_casts,
)
from megatron.kernels.reference.norm import (
    dropout_add_norm_backward,
    dropout_add_norm_forward,
    norm_backward,
    norm_forward,
)
from megatron.kernels.reference.optimizer import adamw, sum_of_squares
from megatron.kernels.reference.philox import fill_normal
from megatron.kernels.reference.qk_norm import (
    qk_norm_backward,
    qk_norm_forward,
    qk_norm_moments,
    qk_norm_projections,
)
from megatron.kernels.reference.rotary import pack_heads, unpack_heads
from megatron.kernels.reference.softmax import softmax_backward, softmax_forward

__all__ = [
    "activation_backward",
    "activation_backward_and_cast",
    "activation_forward",
    "activation_forward_and_cast",
    "adamw",
    "add_column_sums",
    "add_grouped_column_sums",
    "add_grouped_weight_gradient",
    "add_products",
    "add_rows",
    "cast_rows",
    "cast_weights",
    "cross_entropy_backward",
    "decode_attention",
    "dropout_add_backward",
    "dropout_add_forward",
    "dropout_add_norm_backward",
    "dropout_add_norm_backward_and_cast",
    "dropout_add_norm_forward",
    "dropout_add_norm_forward_and_cast",
    "fill_normal",
    "grouped_matmul",
    "grouped_project",
    "log_sum_exp",
    "norm_backward",
    "norm_forward",
    "norm_forward_and_cast",
    "pack_heads",
    "qk_norm_backward",
    "qk_norm_forward",
    "qk_norm_moments",
    "qk_norm_projections",
    "scaled_matmul",
    "softmax_backward",
    "softmax_forward",
    "sort_by_expert",
    "spread_rows",
    "sum_of_squares",
    "sum_rows",
    "sum_rows_backward",
    "top_k",
    "transpose_casts",
    "unpack_heads",
]
