import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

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


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
@pytest.mark.skipif("libasan" in os.environ.get("LD_PRELOAD", ""), reason="ASan replaces malloc")
def test_a_freed_tensors_pages_are_reused():
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], cwd=Path(__file__).parents[3])
    before, supported, after = output.decode().split()
    assert int(before) > 10
    assert (supported, after) == ("True", "0")
