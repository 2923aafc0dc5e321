"""The GPU's backend: the kernels of `reference` in Triton, on the current device and stream.

A model's widths are compile-time constants, so loads are 16 bytes wide and needless masks vanish.
Numbers that change from step to step are never specialised on, so nothing compiles after step one.
The exception is the length of post-training's rows, which has a few classes.
"""

from megatron.kernels.gpu.activation import (
    activation_backward,
    activation_backward_and_cast,
    activation_forward,
    activation_forward_and_cast,
)
from megatron.kernels.gpu.column_sums import add_column_sums
from megatron.kernels.gpu.cross_entropy import cross_entropy_backward, log_sum_exp
from megatron.kernels.gpu.decode_attention import decode_attention
from megatron.kernels.gpu.dropout import dropout_add_backward, dropout_add_forward
from megatron.kernels.gpu.embedding import add_rows
from megatron.kernels.gpu.fp8 import (
    add_products,
    cast_rows,
    cast_weights,
    scaled_matmul,
    transpose_casts,
)
from megatron.kernels.gpu.grouped import (
    add_grouped_column_sums,
    add_grouped_weight_gradient,
    grouped_matmul,
    grouped_project,
)
from megatron.kernels.gpu.norm import (
    dropout_add_norm_forward,
    dropout_add_norm_forward_and_cast,
    norm_forward,
    norm_forward_and_cast,
)
from megatron.kernels.gpu.norm_gradients import (
    dropout_add_norm_backward,
    dropout_add_norm_backward_and_cast,
    norm_backward,
)
from megatron.kernels.gpu.optimizer import adamw, sum_of_squares
from megatron.kernels.gpu.philox import fill_normal
from megatron.kernels.gpu.qk_norm import (
    qk_norm_backward,
    qk_norm_forward,
    qk_norm_moments,
    qk_norm_projections,
)
from megatron.kernels.gpu.rotary import pack_heads, unpack_heads
from megatron.kernels.gpu.routing import (
    sort_by_expert,
    spread_rows,
    sum_rows,
    sum_rows_backward,
    top_k,
)
from megatron.kernels.gpu.softmax import softmax_backward, softmax_forward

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
