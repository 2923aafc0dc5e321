"""The time that the host takes to issue one block's forward and backward, without CUDA graphs.

On a few tokens the device is always done first, so a step lasts as long as its host does. Two runs
that differ only in depth then give the time of a block.
"""

from megatron.doctor.bench import Bench
from megatron.doctor.examination import Facts, Setup
from megatron.doctor.training import GPT2_BLOCK, train

_SHALLOW, _DEEP, _MICRO_BATCHES = 2, 14, 4
_BATCH = f"""--seq-length 16 --max-position-embeddings 16 --micro-batch-size 1
    --global-batch-size {_MICRO_BATCHES}"""
#: The widths of the training run, whose kernels are compiled by now.
_ON_GPU = f"{GPT2_BLOCK} --cuda-graph-impl none"
_ON_CPU = "--hidden-size 16 --num-attention-heads 1 --vocab-size 128"


def examine(setup: Setup) -> Facts:
    bench = Bench(setup)
    flags = f"{_BATCH} {_ON_GPU if bench.on_gpu else _ON_CPU}"
    runs = [train(bench, f"{flags} --num-layers {n}", seconds=1) for n in (_SHALLOW, _DEEP)]
    shallow, deep = (min(i.timers["forward-backward"] for i in run.iterations) for run in runs)
    seconds = (deep - shallow) / (_DEEP - _SHALLOW) / _MICRO_BATCHES
    # Only other work on the host can make the deep model the faster.
    return {"block_seconds": seconds if seconds > 0 else None, "notices": runs[0].job.notices}
