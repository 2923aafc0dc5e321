"""Builds csrc/ into `megatron._native`. Everything else is in pyproject.toml."""

import sys
from pathlib import Path

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import setup

# Apple's compiler has no OpenMP. The kernels then run on one thread.
OPENMP = [] if sys.platform == "darwin" else ["-fopenmp"]

ParallelCompile().install()

setup(
    ext_modules=[
        Pybind11Extension(
            "megatron._native",
            sources=sorted(map(str, Path("csrc").rglob("*.cpp"))),
            depends=sorted(map(str, Path("csrc").rglob("*.h"))),
            cxx_std=17,
            # The kernels say where to fuse a multiply and an add, so their rounding is their own.
            extra_compile_args=["-O3", "-ffp-contract=off", "-fno-math-errno", *OPENMP],
            extra_link_args=OPENMP,
        )
    ]
)
