"""The card's generation, on which some kernels' tiles depend."""

import functools

import torch

#: The generations of the H100 and the B200, in which a program may take 227 KB.
WITH_LARGE_SHARED_MEMORY = 9, 10


@functools.cache
def generation(device: torch.device) -> int:
    """The major compute capability of an NVIDIA card. Anything else gets what fits everywhere."""
    is_nvidia = device.type == "cuda" and not torch.version.hip
    return torch.cuda.get_device_capability(device)[0] if is_nvidia else 0
