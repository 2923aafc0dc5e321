"""The CPU's backend: each function checks its tensors, allocates the results and calls C++.

`reference` defines what each of them computes.
"""

from megatron.kernels.cpu.activation import activation_backward, activation_forward
from megatron.kernels.cpu.column_sums import add_column_sums
from megatron.kernels.cpu.cross_entropy import cross_entropy_backward, log_sum_exp
from megatron.kernels.cpu.decode_attention import decode_attention
from megatron.kernels.cpu.dropout import dropout_add_backward, dropout_add_forward
from megatron.kernels.cpu.embedding import add_rows
from megatron.kernels.cpu.fp8 import (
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
from megatron.kernels.cpu.grouped import (
    add_grouped_column_sums,
    add_grouped_weight_gradient,
    grouped_matmul,
    grouped_project,
)
from megatron.kernels.cpu.norm import (
    dropout_add_norm_backward,
    dropout_add_norm_forward,
    norm_backward,
    norm_forward,
)
from megatron.kernels.cpu.optimizer import adamw, sum_of_squares
from megatron.kernels.cpu.philox import fill_normal
from megatron.kernels.cpu.qk_norm import (
    qk_norm_backward,
    qk_norm_forward,
    qk_norm_moments,
    qk_norm_projections,
)
from megatron.kernels.cpu.rotary import pack_heads, unpack_heads
from megatron.kernels.cpu.routing import (
    sort_by_expert,
    spread_rows,
    sum_rows,
    sum_rows_backward,
    top_k,
)
from megatron.kernels.cpu.softmax import softmax_backward, softmax_forward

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
