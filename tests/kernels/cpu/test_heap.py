import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from megatron.kernels.heap import allocate

# The setting lasts for the life of a process, so it gets one of its own.
SCRIPT = """
import resource, torch
from megatron.kernels import keep_freed_memory

def faults_in_a_steady_state():
    counts = []
    for _ in range(12):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        torch.ones(10_000_000)
        counts.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
    return min(counts)

torch.set_num_threads(1)
print(faults_in_a_steady_state(), keep_freed_memory(), faults_in_a_steady_state())
"""


on_glibc = pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc" or "libasan" in os.environ.get("LD_PRELOAD", ""),
    reason="needs glibc's malloc",
)


def output_of(script):
    command = [sys.executable, "-c", script]
    return subprocess.check_output(command, cwd=Path(__file__).parents[3], text=True)


@on_glibc
def test_a_freed_tensors_pages_are_reused():
    before, supported, after = output_of(SCRIPT).split()
    assert int(before) > 10
    assert (supported, after) == ("True", "0")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(3, 5), (2053, 1031)])
def test_an_allocation_is_an_ordinary_aligned_tensor(shape, dtype):
    x = allocate(torch.empty(0), shape, dtype)
    assert (x.shape, x.dtype, x.data_ptr() % 64, x._base) == (shape, dtype, 0, None)
    assert x.is_contiguous()
    assert x.untyped_storage().nbytes() == x.nbytes


# Each block leaves something small behind, as autograd's nodes are.
BLOCKS = """
import resource, torch
from megatron.kernels import heap

heap.keep_freed_memory()
like, kept = torch.empty(0), []
resident = lambda: int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()
before = resident()
for _ in range(32):
    passing = heap.allocate(like, (1 << 20,)).zero_()
    kept.append((heap.allocate(like, (1 << 20,)).zero_(), [torch.empty(1) for _ in range(50)]))
    del passing
print((resident() - before) / (32 << 22))
"""


@on_glibc
def test_the_heap_grows_no_faster_than_its_tensors():
    assert float(output_of(BLOCKS)) < 1.15
