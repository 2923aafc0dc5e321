"""What the fork server does once, so that no rank has to. None of it starts CUDA."""

from triton.runtime.cache import triton_key

import megatron.cli
import megatron.kernels.gpu  # noqa: F401

triton_key()  # It hashes Triton's whole library.
