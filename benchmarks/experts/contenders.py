"""What runs in a contender's process."""

import importlib
from dataclasses import replace
from multiprocessing.connection import Connection

from benchmarks.experts.scenarios import DENSE, Mixture
from benchmarks.training import contenders
from benchmarks.training.contenders import GEMM, OURS
from benchmarks.training.scenarios import COMPILED

#: Module, function and options. They are imported only where they run.
PEERS = {
    "HF eager": ("mixtral", "steps", {"implementation": "eager"}),
    "HF grouped_mm": ("mixtral", "steps", {"implementation": "grouped_mm"}),
    "HF grouped_mm, untuned": ("mixtral", "steps", {"implementation": "grouped_mm"}),
    "HF bf16 weights": ("mixtral", "steps", {"implementation": "grouped_mm", "dtype": "bfloat16"}),
    "megatron-core, allgather": ("megatron_core_peers", "steps", {"dispatcher": "allgather"}),
    "megatron-core": ("megatron_core_peers", "steps", {"dispatcher": "alltoall"}),
    "megatron-core, ZeRO-1": (
        "megatron_core_peers",
        "steps",
        {"dispatcher": "alltoall", "flags": "--use-distributed-optimizer --overlap-param-gather"},
    ),
}


def contend(name: str, scenario: Mixture, driver: Connection) -> None:
    if name in (OURS, GEMM):
        contenders.contend(name, scenario.as_mixture(), driver)
    elif name == DENSE:
        contenders.contend(OURS, scenario.as_dense(), driver)
    else:
        module, function, options = PEERS[name.removesuffix(COMPILED)]
        scenario = replace(scenario, compiles_blocks=name.endswith(COMPILED))
        if name.startswith("megatron-core"):
            contenders.use_megatron_core()
        make_step = getattr(importlib.import_module(f"benchmarks.experts.{module}"), function)
        contenders.serve(make_step(scenario, **options), scenario, driver)
