"""Which device is examined."""

import platform
import re
from pathlib import Path

import torch

from megatron.config.notices import log
from megatron.doctor.bench import Bench
from megatron.doctor.examination import Facts, Setup
from megatron.kernels import native
from megatron.planner.cards import GIB
from megatron.planner.host_memory import host_memory


def examine(setup: Setup) -> Facts:
    bench, processor = Bench(setup), _processor()
    for notice in bench.notices:
        log.info(notice)
    facts = {
        "type": bench.device.type,
        "name": processor,
        "architecture": native.instruction_sets()[0],
        "memory_gib": host_memory() / GIB,
        "precision": bench.precision,
        "processor": processor,
        "threads": torch.get_num_threads(),
    }
    if not bench.on_gpu:
        return facts
    card = torch.cuda.get_device_properties(bench.device)
    architecture = f"sm_{card.major}{card.minor}"
    return facts | {"name": card.name, "architecture": architecture, "memory_gib": bench.gpu_gib}


def _processor() -> str:
    file = Path("/proc/cpuinfo")
    named = re.search(r"^model name\s*: (.+)", file.read_text() if file.exists() else "", re.M)
    return named[1].strip() if named else platform.machine()
