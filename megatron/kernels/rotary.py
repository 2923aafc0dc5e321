"""Rotary position embedding (Su et al., 2021), pairing each channel with the one half a turn on."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from megatron.kernels.dispatch import body


@functools.lru_cache(maxsize=8)
def rotary_tables(
    positions: int, channels: int, base: float, device: torch.device, stretch: float = 1
) -> tuple[Tensor, Tensor]:
    """Cosines and sines, float32 [position, channels / 2].

    They are no module's buffers, so casting a model to 16 bits cannot blur late positions.
    `stretch` is Llama 3.1's: it slows the pairs that turn less than once in 8,192 positions, spares
    those that turn more than four times, and blends between.
    """
    frequency = base ** -(torch.arange(0, channels, 2, dtype=torch.float64) / channels)
    spared = ((8192 * frequency / math.tau - 1) / 3).clamp(0, 1)
    frequency = torch.lerp(frequency / stretch, frequency, spared)
    angle = torch.outer(torch.arange(positions, dtype=torch.float64), frequency)
    return angle.cos().float().to(device), angle.sin().float().to(device)


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate x [sample, position, head, channel] by `rotary_tables`."""
    return _Rotary.apply(x, cos, sin)


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.tables = cos, sin
        return body(x).rotate(x, cos, sin, backwards=False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return body(grad).rotate(grad, *ctx.tables, backwards=True), None, None
