"""What runs in a contender's process: it sets itself up, then takes steps when told to."""

import importlib
import os
import resource
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import NamedTuple

from benchmarks.training.scenarios import COMPILED, Scenario

OURS, GEMM = "megatron3d", "GEMM"
GEMM_SIZE = {"cpu": 2048, "cuda": 8192}
GEMMS_A_STEP = {"cpu": 4, "cuda": 200}

#: Module, function and options. They are imported only where they run.
CONTENDERS = {
    "PyTorch, untuned": ("one_process", "eager", {}),
    "PyTorch": ("one_process", "eager", {}),
    "torch.compile": ("one_process", "compiled", {}),
    "torch.compile, by block": ("one_process", "compiled_by_block", {}),
    "transformers": ("one_process", "transformers_gpt2", {}),
    "DDP": ("two_ranks", "ddp", {}),
    "FSDP2": ("two_ranks", "fsdp2", {}),
    "DTensor": ("two_ranks", "dtensor", {}),
    "pipelining 1F1B": ("two_ranks", "pipeline", {}),
    "pipelining ZB-V": ("two_ranks", "pipeline", {"zero_bubble": True}),
    "DeepSpeed ZeRO-1": ("deepspeed_peers", "zero1", {}),
    "DeepSpeed pipeline": ("deepspeed_peers", "pipeline", {}),
    "megatron-core": ("megatron_core_peers", "on_cpu", {}),
    "megatron-core, fused": ("megatron_core_peers", "on_cpu", {"fused": True}),
    "megatron-core, fused, ZeRO-1": (
        "megatron_core_peers",
        "on_cpu",
        {"fused": True, "flags": "--use-distributed-optimizer --overlap-param-gather"},
    ),
    "megatron-core, fused, interleaved": (
        "megatron_core_peers",
        "on_cpu",
        {"fused": True, "layout": "Ett|tt|tt|L"},
    ),
}


class Turn(NamedTuple):
    seconds_a_step: float
    loss: float
    peak_bytes: int


def model_flags(scenario: Scenario) -> str:
    """Those that we and Megatron-LM share."""
    return f"""
        --num-layers {scenario.layers} --hidden-size {scenario.hidden}
        --num-attention-heads {scenario.heads} --seq-length {scenario.length}
        --max-position-embeddings {scenario.length} --vocab-size {scenario.vocabulary}
        --micro-batch-size {scenario.micro_batch} --global-batch-size {scenario.batch}
        --hidden-dropout {scenario.dropout} --attention-dropout {scenario.dropout}
        --tensor-model-parallel-size {scenario.tp} --pipeline-model-parallel-size {scenario.pp}
        --lr 1e-4 {"" if scenario.precision == "fp32" else f"--{scenario.precision}"}
    """


def flags_of(scenario: Scenario) -> list[str]:
    return f"""
        {model_flags(scenario)} --train-iters 200 --eval-iters 0 --device {scenario.device}
        --train-data-path {scenario.data} --data-cache-path {scenario.data.parent} {scenario.flags}
    """.split()


def use_megatron_core() -> None:
    """From now on, `megatron` in this process is NVIDIA's package."""
    from tests.megatron_core import site

    if not site().is_dir():
        sys.exit(f"There is no {site()}: `make bench` and `make bench-host` install it.")
    sys.path.insert(0, str(site()))
    warnings.simplefilter("ignore")  # It warns of each optional package that it lacks.


def contend(name: str, scenario: Scenario, driver: Connection) -> None:
    if name == OURS:
        _ours(scenario, driver)
    elif name == GEMM:
        serve(_gemm(scenario), scenario, driver)
    else:
        module, function, options = CONTENDERS[name.removesuffix(COMPILED)]
        scenario = replace(scenario, compiles_blocks=name.endswith(COMPILED))
        if name.startswith("megatron-core"):
            use_megatron_core()
        make_step = getattr(importlib.import_module(f"benchmarks.training.{module}"), function)
        serve(make_step(scenario, **options), scenario, driver)


def _ours(scenario: Scenario, driver: Connection) -> None:
    """The loop of `pretrain_gpt.py`, one iteration at a time."""
    from megatron.config.flags.command_line import read_request
    from megatron.parallel.world import World
    from megatron.training.job import TrainingJob, run_job
    from megatron.training.loop import Trainer

    def work(job: TrainingJob, world: World) -> None:
        trainer = Trainer(job, world)
        iterations = trainer.iterations()
        serve(
            lambda: next(iterations).stats.loss,
            scenario,
            driver,
            trainer.algorithm.finish_param_sync,
        )

    run_job(read_request(flags_of(scenario), os.environ), work)


def _gemm(scenario: Scenario) -> Callable[[], float]:
    import torch

    size, dtype = GEMM_SIZE[scenario.device], {"fp32": torch.float32}.get(scenario.precision)
    a, b, c = torch.randn(3, size, size, device=scenario.device, dtype=dtype or torch.bfloat16)

    def step() -> float:
        for _ in range(GEMMS_A_STEP[scenario.device]):
            torch.mm(a, b.T, out=c)
        return 0.0

    return step


def serve(
    step: Callable[[], float],
    scenario: Scenario,
    driver: Connection,
    settle: Callable[[], None] = lambda: None,
) -> None:
    import torch

    while steps := driver.recv():
        start = time.perf_counter()
        losses = [step() for _ in range(steps)]
        settle()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        if scenario.device == "cuda":
            torch.cuda.synchronize()
            peak = torch.cuda.max_memory_reserved()  # What a CUDA graph holds counts as free.
        driver.send(Turn((time.perf_counter() - start) / steps, losses[-1], peak))
