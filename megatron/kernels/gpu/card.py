"""The card's generation, on which some kernels' tiles depend."""

import functools

import torch

#: The generations in which a program may take 227 KB of shared memory: the H100's and the B200's.
ROOMY = 9, 10


@functools.cache
def generation(device: torch.device) -> int:
    """The major compute capability of an NVIDIA card. Anything else gets what fits everywhere."""
    is_nvidia = device.type == "cuda" and not torch.version.hip
    return torch.cuda.get_device_capability(device)[0] if is_nvidia else 0
