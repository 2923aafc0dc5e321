"""What runs in a contender's process. It imports `megatron` late, from the chosen checkout."""

import cProfile
import dataclasses
import os
import pstats
import sys
from collections import Counter
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.host_time.cases import CONTEXT, GPT2, ROWS, Case
from benchmarks.training.contenders import model_flags, use_megatron_core
from tests.null_gpu.control import fake_other_ranks, fake_process_groups, recording

#: Enough for a graph to be captured and checked.
_FIRST_TOKENS = 8


class Setup(NamedTuple):
    case: Case
    data: Path
    #: `time.perf_counter` or `time.process_time`.
    clock: Callable[[], float]
    checkout: Path


class Turn(NamedTuple):
    """Seconds: for the case's unit, and for each pass of one block over one micro-batch."""

    seconds: float
    forward: float = 0
    backward: float = 0


#: Takes so many steps, or decodes so many tokens.
Take = Callable[[int], Turn]


def ours(setup: Setup, driver: Connection) -> None:
    _serve(_prepare(setup), driver)


def plain_pytorch(setup: Setup, driver: Connection) -> None:
    from benchmarks.training.one_process import eager

    step = eager(dataclasses.replace(GPT2, data=setup.data))
    _serve(lambda steps: Turn(_seconds(setup, step, steps) / steps), driver)


def megatron_core(setup: Setup, driver: Connection) -> None:
    """Its sequence parallelism needs Apex or Transformer Engine, so it gets a larger card."""
    os.environ["NULL_GPU_GIB"] = "256"
    os.environ.update(TORCH_CPP_LOG_LEVEL="ERROR", TQDM_DISABLE="1")  # It is noisy in a capture.
    use_megatron_core()
    from benchmarks.training.megatron_core_peers import on_null_gpu

    case = setup.case
    flags = case.flags or model_flags(GPT2)
    flags = flags.replace("--sequence-parallel", "").replace("--mock-data", "")
    flags += f" --nproc {case.ranks}" + " --cuda-graph-impl local" * case.allows_graphs
    fake_process_groups(case.ranks)
    step, blocks = on_null_gpu(dataclasses.replace(GPT2, data=setup.data), flags)
    units = blocks if case.unit == "block" else 1
    _serve(lambda steps: Turn(_seconds(setup, step, steps) / steps / units), driver)


def launches(setup: Setup, driver: Connection) -> None:
    """Of one micro-batch: what a step of four launches beyond a step of three."""
    sys.path.insert(0, str(setup.checkout))
    from megatron.training.loop import Trainer

    def of_a_step(micro_batches: int) -> Counter[str]:
        size = str(micro_batches * GPT2.micro_batch)
        iterations = Trainer(*_rank_zero(setup, "--global-batch-size", size)).iterations()
        next(iterations)
        with recording() as log:
            next(iterations)
        # The reader's thread copies the next batch whenever it is ready.
        return Counter(call.kind for call in log.launches if call.name != "pinned to device")

    counts = of_a_step(4) - of_a_step(3)
    _serve(lambda _: counts, driver)


def profile(setup: Setup, driver: Connection) -> None:
    import torch

    take, profiler = _prepare(setup), cProfile.Profile()
    # The profiler sees only this thread, so backward must run on it.
    with torch.autograd.set_multithreading_enabled(False):
        take(3)
        profiler.runcall(take, setup.case.turn)
    statistics = pstats.Stats(profiler, stream=sys.stderr).strip_dirs()
    for order in "cumulative", "tottime":
        statistics.sort_stats(order).print_stats(50)
    _serve(lambda _: None, driver)


def _serve(answer: Callable[[int], object], driver: Connection) -> None:
    while count := driver.recv():
        driver.send(answer(count))


def _seconds(setup: Setup, work: Callable[[], object], times: int = 1) -> float:
    start = setup.clock()
    for _ in range(times):
        work()
    return setup.clock() - start


def _prepare(setup: Setup) -> Take:
    sys.path.insert(0, str(setup.checkout))
    return _decoding(setup) if setup.case.unit == "token" else _training(setup)


def _training(setup: Setup) -> Take:
    from megatron.pipeline.stage import Stage
    from megatron.training.loop import Trainer

    spent: Counter[str] = Counter()

    def timed(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            start = setup.clock()
            result = method(*arguments, **options)
            spent[method.__name__] += setup.clock() - start
            return result

        return call

    Stage.forward, Stage.backward = timed(Stage.forward), timed(Stage.backward)
    job, world = _rank_zero(setup)
    iterations, batch = Trainer(job, world).iterations(), job.config.batch
    micro_batches = batch.global_batch_size // batch.micro_batch_size // job.topology.dp
    blocks = job.config.model.num_layers // job.topology.pp * micro_batches

    def take(steps: int) -> Turn:
        spent.clear()
        seconds = _seconds(setup, lambda: next(iterations), steps) / steps
        passes = (spent[name] / steps / blocks for name in ("forward", "backward"))
        return Turn(seconds / blocks if setup.case.unit == "block" else seconds, *passes)

    return take


def _decoding(setup: Setup) -> Take:
    from megatron.config.inference import SamplingConfig
    from megatron.engine.engine import Engine
    from megatron.inference.generation import Generator, Prompt

    job, world = _rank_zero(setup, "--eval-only", "--eval-iters", "1")
    generator = Generator(Engine(job.engines[0], world), SamplingConfig(), seed=1, end_tokens=())

    def take(tokens: int) -> Turn:
        """The prompts' pass is not counted."""
        times = []

        def note(row: int, _: object) -> bool:
            if row == 0:
                times.append(setup.clock())
            return False

        # The last tokens may have been issued before the first of them was read.
        most = _FIRST_TOKENS + tokens + _FIRST_TOKENS
        generator.complete([Prompt([1] * CONTEXT, row, most) for row in range(ROWS)], note)
        return Turn((times[_FIRST_TOKENS + tokens] - times[_FIRST_TOKENS]) / tokens)

    return take


def _rank_zero(setup: Setup, *more_flags: str) -> tuple[Any, Any]:
    """Its job and world, with no other rank running."""
    from megatron.config.flags.command_line import read_request
    from megatron.parallel.device import activate
    from megatron.parallel.world import World
    from megatron.training.job import prepare

    case, words = setup.case, [*setup.case.words(setup.data), *more_flags]
    if not case.allows_graphs:
        words += ["--cuda-graph-impl", "none"]
    sizes = {"WORLD_SIZE": str(case.ranks), "LOCAL_WORLD_SIZE": str(min(8, case.ranks))}
    job = prepare(read_request(words, {**os.environ, **sizes}))
    activate(job.hardware.device, job.config.compute, job.launch)
    if case.ranks > 1:
        fake_other_ranks(case.ranks)
    return job, World(job.topology, job.hardware.device, "nccl")
