"""Chooses a rank's device and backend, before any rank waits for another."""

import os
from typing import NamedTuple

import torch

from megatron import kernels
from megatron.config.errors import UserError
from megatron.config.launch import Launch, LaunchConfig
from megatron.config.parallel import ComputeConfig


class Hardware(NamedTuple):
    device: torch.device
    backend: str
    shares_memory: bool = False
    notices: tuple[str, ...] = ()


def choose_hardware(config: LaunchConfig, launch: Launch) -> Hardware:
    cpu = Hardware(torch.device("cpu"), "gloo", shares_memory=config.distributed_backend != "gloo")
    if config.device == "cpu":
        return cpu
    gpus = torch.cuda.device_count()
    if gpus == 0 and config.device == "cuda":
        raise UserError(
            f"--device cuda, but torch {torch.__version__} sees no GPU. "
            "Check the driver and CUDA_VISIBLE_DEVICES, or use --device cpu."
        )
    if gpus == 0:
        return cpu._replace(notices=("No GPU found: running on CPU, with Gloo.",))
    if config.distributed_backend == "nccl" and launch.local_size > gpus:
        raise UserError(
            f"{launch.local_size} ranks on this machine need a GPU each under NCCL, but it has "
            f"{gpus}. Start {gpus} a machine, or let them share with --distributed-backend gloo."
        )
    return Hardware(torch.device("cuda", launch.local_rank % gpus), config.distributed_backend)


def activate(device: torch.device, compute: ComputeConfig, place: Launch) -> None:
    """Set what torch keeps for the whole process."""
    if place.meeting_file and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // place.local_size))
    if device.type != "cuda":
        kernels.keep_freed_memory()
        return
    torch.cuda.set_device(device)
    torch.cuda.init()
    torch.set_float32_matmul_precision("high" if compute.tf32 else "highest")
    if compute.deterministic_mode:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
