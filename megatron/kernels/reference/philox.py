"""Initial weights, drawn from a Philox stream."""

import torch
from torch import Tensor

from megatron.kernels.philox import standard_normal

_NORMALS_AT_ONCE = 1 << 22


def fill_normal(out: Tensor, key: int, std: float, first_index: int, row_stride: int) -> None:
    """Set out[r, c] to value `first_index + r * row_stride + c` of the key's N(0, std²) stream."""
    rows, columns = out.shape
    column = torch.arange(columns, device=out.device)
    step = max(1, _NORMALS_AT_ONCE // columns)
    for first in range(0, rows, step):
        row = torch.arange(first, min(first + step, rows), device=out.device).unsqueeze(1)
        out[first : first + step] = std * standard_normal(
            key, first_index + row * row_stride + column
        )
