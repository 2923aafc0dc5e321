"""Runs the real trainer on a tiny model, on any number of ranks, and brings back what it did.

The rig: 4 layers, hidden 32, 4 heads, sequence 16, vocabulary 101, global batch 8, real text.
"""

import dataclasses
import functools
import inspect
import os
import pickle
import shlex
import tempfile
import textwrap
import warnings
from functools import partial
from pathlib import Path

import pytest
import torch

from megatron.config.flags.command_line import read_request
from megatron.data.indexed import write_dataset
from megatron.launch import local_ranks
from megatron.launch.local_ranks import launch
from megatron.parallel.boxes import Box
from megatron.pretrained.inheritance import inherit
from megatron.training.job import run_job
from megatron.training.loop import Trainer
from megatron.training.reports import Report

# Each rank of each test would import these anew.
local_ranks._PRELOADED += ["hypothesis.strategies", "tests.harness", "torch._dynamo", "numpy.ma"]
local_ranks._PRELOADED += ["tests.frozen_heap"]

ROOT = Path(__file__).parents[1]
EOD = 100
RIG = """
    --num-layers 4 --hidden-size 32 --num-attention-heads 4 --seq-length 16
    --max-position-embeddings 16 --vocab-size 101 --make-vocab-size-divisible-by 1
    --micro-batch-size 2 --global-batch-size 8 --lr 1e-3 --lr-decay-style constant
    --clip-grad 0.5 --split 90,5,5 --eval-iters 0 --log-level error --device cpu
"""
NO_DROPOUT = "--hidden-dropout 0 --attention-dropout 0"
LLAMA = """
    --normalization RMSNorm --swiglu --ffn-hidden-size 48 --disable-bias-linear
    --group-query-attention --num-query-groups 2 --position-embedding-type rope
    --untie-embeddings-and-output-weights
"""
LATENT = """
    --multi-latent-attention --position-embedding-type rope --qk-layernorm --q-lora-rank 12
    --kv-lora-rank 10 --qk-head-dim 8 --qk-pos-emb-head-dim 4 --v-head-dim 6
"""


@functools.cache
def corpus():
    """The source of `textwrap`, a character a token and a line a document."""
    lines = filter(None, map(str.strip, inspect.getsource(textwrap).splitlines()))
    prefix = Path(tempfile.mkdtemp(dir=os.environ["XDG_CACHE_HOME"]), "text")
    write_dataset(prefix, [[(ord(char) - 32) % EOD for char in line] + [EOD] for line in lines])
    return prefix


def layout(tp=1, pp=1, dp=1, cp=1):
    return (
        f"--tensor-model-parallel-size {tp} --pipeline-model-parallel-size {pp} "
        + f"--context-parallel-size {cp} " * (cp > 1)
        + f"--nproc {tp * pp * dp * cp}"
    )


def command(*flags):
    """The rig's flags and these, which beat them."""
    given = shlex.split(" ".join(map(str, flags)))
    has_data = any("data-path" in word or "split-paths" in word for word in given)
    rig = RIG.replace("--split 90,5,5", "") if has_data else f"{RIG} --data-path {corpus()}"
    return [*rig.split(), *given]


def on_ranks(work, *flags, customize=None):
    """What `work(job, world)` returns on each rank."""
    request = read_request(command(*flags), {}, inherit)
    with tempfile.TemporaryDirectory() as folder:
        launch(request, partial(_rank, work=work, customize=customize, folder=Path(folder)))
        paths = (Path(folder, str(rank)) for rank in range(request.topology.size))
        return [pickle.loads(path.read_bytes()) for path in paths]


def _rank(request, work, customize, folder):
    def keep_result(job, world):
        (folder / str(world.rank)).write_bytes(pickle.dumps(work(job, world)))

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with warnings.catch_warnings(action="error"):
            run_job(request, keep_result, customize)
    finally:
        torch.set_num_threads(threads)


@dataclasses.dataclass
class Run:
    """Tensors are whole, by global name. States are by kind first."""

    iterations: list
    evaluations: list
    initial: dict
    first_gradients: dict
    final: dict

    @property
    def losses(self):
        return [each.stats.loss for each in self.iterations]

    @property
    def norms(self):
        return [each.stats.grad_norm for each in self.iterations]


def train(*flags, customize=None):
    return joined(on_ranks(record, *flags, customize=customize))


def joined(of_ranks):
    initial, gradients, final = (
        assemble(each for result in of_ranks for each in getattr(result, field))
        for field in ("initial", "first_gradients", "final")
    )
    last = of_ranks[-1]
    return Run(last.iterations, last.evaluations, initial, gradients.get("gradient"), final)


#: For runs that several tests compare with.
train_once = functools.cache(train)


def record(job, world):
    return record_trainer(Trainer(job, world))


def record_trainer(trainer):
    run = Run([], [], [], [], [])

    class Recorder(Report):
        def iteration(self, record):
            if not run.iterations:
                shards = trainer.engine.state.gradient_shards()
                run.first_gradients = copied(("gradient", shard) for shard in shards)
            run.iterations.append(record)

        def evaluation(self, record):
            run.evaluations.append(record)

    run.initial = copied(trainer.engine.optimizer.counted_shards())
    trainer.run([Recorder()])
    run.final = copied(trainer.engine.optimizer.counted_shards())
    return run


def copied(shards):
    """Copies first: storage that NumPy has seen can no longer be freed."""
    return [
        (kind, shard._replace(values=shard.values.to("cpu", torch.float32, copy=True).numpy()))
        for kind, shard in shards
    ]


def assemble(shards):
    """Also checks that the shards cover each tensor exactly once."""
    wholes, covers = {}, {}
    for kind, (name, shape, box, values) in shards:
        place = box.within(Box.whole(shape))
        wholes.setdefault(kind, {}).setdefault(name, torch.zeros(shape))[place] = torch.tensor(
            values
        )
        covers.setdefault((kind, name), torch.zeros(shape))[place] += 1
    assert all((cover == 1).all() for cover in covers.values())
    return wholes


def perturbed(model):
    """Biases of zero and gains of one would hide mistakes."""
    layers = (
        dataclasses.replace(each, build=partial(_perturb, each.build)) for each in model.layers
    )
    return dataclasses.replace(model, layers=tuple(layers))


def _perturb(build, context):
    layer = build(context)
    for weight in layer.parameters():
        if weight.ndim == 1 or getattr(weight, "role", None) == "vector":
            weight.distribution = weight.distribution[0], 0.1
    return layer


def assert_same_tensors(actual, expected, rtol=1e-5, atol=1e-6):
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol)


def assert_same_run(actual, expected):
    """The promise, in float32."""
    assert_same_tensors(actual.initial["weight"], expected.initial["weight"], rtol=0, atol=0)
    assert_same_tensors(actual.first_gradients, expected.first_gradients)
    assert actual.losses == pytest.approx(expected.losses, rel=1e-5)
    assert actual.norms == pytest.approx(expected.norms, rel=1e-4)
    losses = [[each.loss for each in run.evaluations] for run in (actual, expected)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
