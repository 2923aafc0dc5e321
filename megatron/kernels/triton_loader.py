"""Imports the Triton backend on first use, so that a CPU run needs no Triton."""

import importlib
import os
import tempfile
from pathlib import Path
from typing import Any


class TritonBackend:
    """The GPU's backend: the functions of `megatron.kernels.gpu`, each of which may be replaced."""

    def __getattr__(self, name: str) -> Any:
        # Python comes here only once for each name.
        keep_cache_on_node()
        kernel = getattr(importlib.import_module("megatron.kernels.gpu"), name)
        setattr(self, name, kernel)
        return kernel


def keep_cache_on_node() -> None:
    """Put Triton's cache in a temporary folder. In the home folder, ranks would race over NFS."""
    if "TRITON_CACHE_DIR" in os.environ or "TRITON_HOME" in os.environ:
        return
    cache = Path(tempfile.gettempdir(), f"megatron-triton-{os.getuid()}")
    cache.mkdir(mode=0o700, exist_ok=True)
    # Triton loads code from its cache, so a folder that another user made will not do.
    ours = cache.lstat().st_uid == os.getuid()
    os.environ["TRITON_CACHE_DIR"] = str(cache) if ours else tempfile.mkdtemp(prefix=cache.name)
