"""A rank's activations under context parallelism, as a share of one process's.

It counts every tensor that the passes make on real CPU ranks, so the peak includes the messages'
buffers and the kernels' workspace.
"""

import argparse
import json
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

from megatron.config.flags.command_line import read_request
from megatron.engine.engine import Engine
from megatron.launch.local_ranks import launch
from megatron.parallel.world import World
from megatron.pipeline.stage import Stage
from megatron.training.batches import BatchReader
from megatron.training.job import TrainingJob, run_job
from tests.planner.census import Census

#: With two micro-batches and no ZeRO, the weights' gradients exist before the count starts.
RUN = """
    --num-layers 8 --hidden-size 256 --num-attention-heads 8 --micro-batch-size 1
    --global-batch-size 2 --zero-stage 0 --mock-data --vocab-size 4096 --lr 1e-4 --train-iters 1
    --eval-iters 0 --attention-dropout 0 --device cpu --distributed-backend gloo --log-level error
"""
LLAMA = """
    --normalization RMSNorm --swiglu --ffn-hidden-size 896 --disable-bias-linear
    --group-query-attention --num-query-groups 2 --position-embedding-type rope
"""
MODELS = {"GPT": "", "Llama": LLAMA, "Llama, recomputed": f"{LLAMA} --checkpoint-activations"}
FORMS = {"all-to-all": "a2a", "zig-zag": "allgather"}


def activations(job: TrainingJob, world: World) -> tuple[int, int]:
    """The bytes when backward starts, and at their peak, on the fullest rank."""
    engine, kept, backward = Engine(job.engines[0], world), [], Stage.backward
    (batches,) = BatchReader(job.config, job.tokenizer.eod, world).read(
        job.corpus.train, [range(2)]
    )
    engine.state.begin_gradients(len(batches), late=False)

    def counted(*arguments: object) -> object:
        kept.append(census.now)
        return backward(*arguments)

    with Census().of(world.device) as census, mock.patch.object(Stage, "backward", counted):
        engine.compute_gradients(batches)
    return world.control.combine(max(kept), max), world.control.combine(census.peak, max)


def measured(flags: str) -> tuple[int, int]:
    request = read_request(f"{RUN} {flags}".split(), {})
    with tempfile.NamedTemporaryFile() as file:
        launch(request, partial(run_job, work=partial(_record, file.name)))
        return json.load(file)


def _record(path: str, job: TrainingJob, world: World) -> None:
    sizes = activations(job, world)
    if world.is_last:
        Path(path).write_text(json.dumps(sizes))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seq-length", type=int, default=4096)
    parser.add_argument("--context-parallel-size", type=int, default=2)
    options = parser.parse_args()
    length, ranks = options.seq_length, options.context_parallel_size
    print(f"{'model':20}{'form':14}{'kept, MB':>10}{'share':>7}{'peak, MB':>10}{'share':>7}")
    for model, flags in MODELS.items():
        flags += f" --seq-length {length} --max-position-embeddings {length}"
        spread = f"{flags} --nproc {ranks} --context-parallel-size {ranks} --cp-comm-type"
        rows = {"one process": (alone := measured(flags))}
        rows |= {form: measured(f"{spread} {value}") for form, value in FORMS.items()}
        for form, sizes in rows.items():
            cells = (f"{a / 1e6:10.1f}{a / b:7.3f}" for a, b in zip(sizes, alone, strict=True))
            print(f"{model:20}{form:14}{''.join(cells)}", flush=True)


if __name__ == "__main__":
    main()
