"""NCCL's settings, and its flight record."""

import ctypes
import os
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from megatron.config.job import JobConfig

_BLACKWELL = 10


def group_options(timeout: timedelta) -> Any:
    """Asks for a stream of high priority, so that messages get multiprocessors before products."""
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options._timeout = timeout  # torch warns if that is not the group's
    return options


def launch_in_order(config: JobConfig) -> None:
    """Have the GPU start kernels in the order of issue, where Megatron does. Call it before CUDA.

    A TP message is then under way before the product beside it fills the GPU. In return, a message
    that queues behind another holds up all later kernels, which would undo ZeRO-3's prefetching.
    Blackwell needs no such help.
    """
    parallel, launch = config.parallel, config.launch
    if launch.device == "cpu" or launch.distributed_backend != "nccl":
        return
    if parallel.tensor_model_parallel_size > 1 and parallel.zero_stage < 3 and not _is_blackwell():
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")


def write_flight_record(path: Path) -> None:
    """This rank's last NCCL calls, with their sizes, states and stacks, for `torchfrtrace`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(torch._C._distributed_c10d._dump_nccl_trace())  # type: ignore[attr-defined]


def _is_blackwell() -> bool:
    """Whether the card is a Blackwell or later. It asks NVML, since torch would start CUDA."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return False
    card, major, minor = ctypes.c_void_p(), ctypes.c_int(), ctypes.c_int()
    nvml.nvmlInit_v2()
    nvml.nvmlDeviceGetHandleByIndex_v2(0, ctypes.byref(card))
    nvml.nvmlDeviceGetCudaComputeCapability(card, ctypes.byref(major), ctypes.byref(minor))
    return major.value >= _BLACKWELL
