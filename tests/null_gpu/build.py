"""Builds the stand-in libraries, and says what a process needs to run on them."""

import fcntl
import hashlib
import os
import platform
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

SOURCES = Path(__file__).with_name("library")
ROOT = Path(__file__).parents[2]


def obstacle():
    """Why this Python cannot have a null GPU, or None."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return "it needs torch's CUDA build for x86-64 Linux"
    if not _packages() or not (_packages() / "nvidia/cu13/include").is_dir():
        return f"{sys.executable} has no CUDA 13 build of torch. `make test-null-gpu` installs one"
    return None


def environment():
    """Ours, with what puts a new process on the null GPU. The first call builds the libraries."""
    cache = Path(os.environ.get("NULL_GPU_CACHE") or Path.home() / ".cache/megatron-null-gpu")
    folder = _build(cache)
    return {
        "TRITON_CACHE_DIR": str(cache / "triton"),
        "GLOO_SOCKET_IFNAME": "lo",
        **os.environ,
        "LD_PRELOAD": str(folder / "libcuda.so.1"),
        "TRITON_LIBCUDA_PATH": str(folder),
        "LD_LIBRARY_PATH": _before("LD_LIBRARY_PATH", folder),
        "PATH": _before("PATH", Path(sys.executable).parent),
        "PYTHONPATH": _before("PYTHONPATH", ROOT),
    }


def _before(variable, folder):
    return os.pathsep.join(filter(None, (str(folder), os.environ.get(variable))))


def _packages():
    """Where torch is installed. Importing it would take seconds."""
    found = next(iter(metadata.distributions(name="torch")), None)
    return found and Path(found.locate_file(""))


def _build(cache):
    digest = hashlib.sha256(f"{_packages()} {metadata.version('torch')}".encode())
    for path in [Path(__file__), *sorted(SOURCES.iterdir())]:
        digest.update(path.read_bytes())
    folder = cache / digest.hexdigest()[:16]
    cache.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            print("Building the null GPU.", file=sys.stderr)
            with tempfile.TemporaryDirectory(dir=cache) as scratch:
                _compile(Path(scratch, "built")).rename(folder)
    return folder


def _compile(folder):
    folder.mkdir()
    packages, observer = _packages(), SOURCES / "observer.cpp"
    # Only Triton has the headers under crt/, which CUDA's own include.
    homes = "nvidia/cu13", "nvidia/nccl", "nvidia/cudnn", "triton/backends/nvidia", "torch"
    compiler = [os.environ.get("CXX", "c++"), "-std=c++20", "-shared", "-fPIC", "-DNDEBUG"]
    compiler += [f"-isystem{packages / home / 'include'}" for home in homes]
    driver = ["-O2", "-Wl,-soname,libcuda.so.1", *sorted(set(SOURCES.glob("*.cpp")) - {observer})]
    torch = [f"-L{packages / 'torch/lib'}", "-lc10", "-lc10_cuda", "-ltorch_cpu"]
    builds = [
        subprocess.Popen([*compiler, *driver, "-ldl", "-o", folder / "libcuda.so.1"]),
        subprocess.Popen([*compiler, observer, *torch, "-o", folder / "libobserver.so"]),
    ]
    if sum(build.wait() != 0 for build in builds):
        sys.exit("The null GPU did not compile. It needs a C++20 compiler: set CXX.")
    return folder
