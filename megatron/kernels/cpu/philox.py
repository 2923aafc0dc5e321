"""Initial weights, drawn from a Philox stream."""

from torch import Tensor

from megatron.kernels.native import expect, launch


def fill_normal(out: Tensor, key: int, std: float, first_index: int, row_stride: int) -> None:
    rows, columns = out.shape
    expect(out.shape, out)
    if first_index < 0 or row_stride < 0:
        raise ValueError(f"a stream starts at 0, got index {first_index} and stride {row_stride}")
    launch("fill_normal", out, rows, columns, key, std, first_index, row_stride)
