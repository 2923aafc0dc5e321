"""Chooses a rank's device and backend, before any rank waits for another."""

import os
from typing import NamedTuple

import torch

from megatron import kernels
from megatron.config.errors import UserError
from megatron.config.launch import Launch, LaunchConfig
from megatron.config.parallel import ComputeConfig
from megatron.config.training import TrainConfig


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
    device = torch.device("cuda", launch.local_rank % gpus)
    if launch.task:  # srun may show each rank only its own
        gpus = max(gpus, launch.task.node_gpus)
    if config.distributed_backend == "nccl" and launch.local_size > gpus:
        raise UserError(
            f"{launch.local_size} ranks on this machine need a GPU each under NCCL, but it has "
            f"{gpus}. Start {gpus} a machine, or let them share with --distributed-backend gloo."
        )
    hardware = Hardware(device, config.distributed_backend)
    if launch.task and launch.local_size < gpus:
        notice = f"Only {launch.local_size} of a node's {gpus} GPUs will work: a task is one rank."
        return hardware._replace(notices=(f"{notice} Give srun --ntasks-per-node {gpus}.",))
    return hardware


def idle_flags(config: TrainConfig, device: torch.device) -> list[str]:
    """A notice of the flags that this device makes nothing of, if any are set."""
    if device.type == "cpu":
        names = config.compute.set_flags("tf32", "deterministic_mode", "cuda_graph_impl")
        names += config.optimizer.set_flags("optimizer_cpu_offload")
        return [f"A CPU gains nothing from {' '.join(names)}"] if names else []
    if config.compute.tf32 and (card := torch.cuda.get_device_properties(device)).major < 8:
        return [f"--tf32 has no effect on the {card.name}, which is older than Ampere."]
    return []


def activate(device: torch.device, compute: ComputeConfig, place: Launch) -> None:
    """Set what torch keeps for the whole process."""
    if "OMP_NUM_THREADS" not in os.environ:
        _share_cores(place)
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


def _share_cores(place: Launch) -> None:
    """Each rank would take them all. torchrun prevents that, but --nproc and srun do not."""
    if place.meeting_file:
        torch.set_num_threads(max(1, torch.get_num_threads() // place.local_size))
    elif place.task:
        torch.set_num_threads(min(torch.get_num_threads(), place.task.cpus))
