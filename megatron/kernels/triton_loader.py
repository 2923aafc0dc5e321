"""Starts Triton on first use, and finds out whether it works on this node."""

import functools
import importlib
import logging
import os
import tempfile
from pathlib import Path
from types import ModuleType

import torch


@functools.cache
def triton_bodies(device: torch.device) -> ModuleType | None:
    """`megatron.kernels.gpu`, or None after a warning if a trial kernel does not run."""
    trial = torch.ones(16, device=device)
    try:
        keep_cache_on_node()
        bodies = importlib.import_module("megatron.kernels.gpu")
        bodies.sum_of_squares(trial)
    except Exception as error:  # Triton has no one type for a missing compiler, header or driver.
        logging.getLogger("megatron").warning(
            "Triton cannot run here, so the slower PyTorch kernels will. It needs the triton "
            "package, a C compiler (set CC) and Python's headers. %s: %s",
            type(error).__name__,
            error,
        )
        return None
    return bodies


def keep_cache_on_node() -> None:
    """Triton's default is the home directory, where a cluster's ranks would race over NFS."""
    if "TRITON_CACHE_DIR" in os.environ or "TRITON_HOME" in os.environ:
        return
    cache = Path(tempfile.gettempdir(), f"megatron-triton-{os.getuid()}")
    cache.mkdir(mode=0o700, exist_ok=True)
    # Triton loads code from its cache, so a folder that another user made will not do.
    ours = cache.lstat().st_uid == os.getuid()
    os.environ["TRITON_CACHE_DIR"] = str(cache) if ours else tempfile.mkdtemp(prefix=cache.name)
