"""The angles of the rotary position embedding (Su et al., 2021)."""

import functools

import torch
from torch import Tensor

from megatron.kernels.specs import Rotary


def rotary_tables(rotary: Rotary, positions: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Cosines and sines, float32 [position, channels / 2], for at least that many positions.

    They are no module's buffers, so casting a model to 16 bits cannot blur late positions.
    """
    return _tables(rotary, 1 << (positions - 1).bit_length(), device)


@functools.cache  # None is ever dropped, since a CUDA graph may hold its address.
def _tables(rotary: Rotary, positions: int, device: torch.device) -> tuple[Tensor, Tensor]:
    channels, base, _, slowdowns, gain = rotary
    frequency = base ** -(torch.arange(0, channels, 2, dtype=torch.float64) / channels)
    frequency /= torch.tensor(slowdowns or 1, dtype=torch.float64)
    angle = torch.outer(torch.arange(positions, dtype=torch.float64), frequency)
    return (gain * angle.cos()).float().to(device), (gain * angle.sin()).float().to(device)
