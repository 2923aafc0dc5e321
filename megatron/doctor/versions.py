"""The versions of the software that a run depends on. What is absent is None."""

import importlib
import importlib.util
import platform
import shutil
import subprocess

import torch

from megatron import __version__
from megatron.config.notices import log
from megatron.doctor.examination import Facts, Setup


def examine(setup: Setup) -> Facts:
    facts: Facts = {
        "megatron3d": __version__,
        "Python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        "torch": torch.__version__,
        "CUDA": torch.version.cuda,
    }
    for name, ask in {"driver": _driver, "cuDNN": _cudnn, "NCCL": _nccl, "Triton": _triton}.items():
        try:
            facts[name] = ask()
        except Exception as error:  # Such as another cuDNN on LD_LIBRARY_PATH than torch's own.
            facts[name] = None
            log.warning(f"{name} does not give its version: {error}")
    return facts


def _driver() -> str | None:
    if not (torch.cuda.is_available() and shutil.which("nvidia-smi")):
        return None
    query = "nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"
    return subprocess.check_output(query, text=True, timeout=60).split()[0]


def _cudnn() -> str | None:
    number = torch.backends.cudnn.version() if torch.version.cuda else None
    return f"{number // 10_000}.{number // 100 % 100}.{number % 100}" if number else None


def _nccl() -> str | None:
    if not torch.distributed.is_nccl_available():
        return None
    return ".".join(map(str, torch.cuda.nccl.version()))


def _triton() -> str | None:
    is_installed = importlib.util.find_spec("triton")
    return importlib.import_module("triton").__version__ if is_installed else None
