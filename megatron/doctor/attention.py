"""Each attention kernel's error against plain PyTorch, and its rate forward and backward."""

from functools import partial

from megatron.config.notices import log
from megatron.doctor.bench import Bench
from megatron.doctor.examination import Facts, Setup
from megatron.kernels import Heads
from megatron.kernels.attention import choice
from megatron.kernels.attention.cases import case_of
from megatron.kernels.attention.problem import Problem
from megatron.kernels.attention.tiled import TiledAttention
from megatron.model.context import DTYPES

_HEADS = Heads(groups=8, sharing=1, channels=128)
#: Samples and positions. On a GPU they are enough for the launches not to count.
_ON_GPU, _ON_CPU = (8, 4096), (1, 512)
#: Two products forward and four backward, over the half of the scores that is not masked.
_FLOPS_A_SCORE = 6 * _HEADS.channels


def examine(setup: Setup) -> Facts:
    bench, facts = Bench(setup), {}
    samples, positions = shape = _ON_GPU if bench.on_gpu else _ON_CPU
    plain = Problem(bench.device, DTYPES[bench.precision], _HEADS, *shape, is_fixed=True)
    problems = {
        "causal": plain,
        "documents": plain._replace(has_documents=True),
        "dropout": plain._replace(dropout=0.1),
        "soft cap": plain._replace(soft_cap=50),
        "zig-zag": plain._replace(zigzag_ranks=2),
    }
    for mask, problem in problems.items():
        case = case_of(problem)
        flops = _FLOPS_A_SCORE * samples * _HEADS.groups * positions**2 / problem.zigzag_ranks
        kernels = (
            choice.candidates(problem.variant, problem.fixed_shape)
            if bench.on_gpu
            else [TiledAttention()]
        )
        for kernel in kernels:
            name, (error, fault) = f"{mask}, {kernel.name}", case.verdict(kernel)
            if fault:
                log.warning(f"{name} {fault}")
            seconds = None if fault else bench.seconds(partial(case.run, kernel), calls=3)
            facts[name] = {
                "passed": not fault,
                "error": error,
                "seconds": seconds,
                "tflops": flops / seconds / 1e12 if seconds and mask != "documents" else None,
            }
    return facts
