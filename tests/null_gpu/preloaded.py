"""What the fork server does once, so that no rank has to. None of it starts CUDA."""

import fcntl
import os
from pathlib import Path

import triton.compiler
from triton.runtime.cache import triton_key

import megatron.cli
import megatron.kernels.gpu  # noqa: F401

_compile = triton.compiler.compile


def _compile_once(source, *arguments, **options):
    """The ranks all want a kernel at the same moment. So all but one wait for it to be cached."""
    folder = Path(os.environ["TRITON_CACHE_DIR"], "locks")
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / source.hash()).open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        return _compile(source, *arguments, **options)


triton.compiler.compile = _compile_once
triton_key()  # It hashes Triton's whole library.
