"""How long a save stalls training, beside `torch.save` of the same state with fsync."""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch

from megatron.config.flags.command_line import read_request
from megatron.parallel.world import World
from megatron.training.job import TrainingJob, run_job
from megatron.training.loop import Trainer

GPT2 = """
    --num-layers 12 --hidden-size 768 --num-attention-heads 12 --max-position-embeddings 1024
    --seq-length 256 --micro-batch-size 1 --mock-data --vocab-size 50257 --lr 1e-4 --eval-iters 0
    --train-iters 1000 --save-interval 1 --keep-last 1 --log-level error
"""


def torch_save(state: object, path: Path) -> None:
    with path.open("wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())


def compare(job: TrainingJob, world: World, folder: Path, rounds: int) -> None:
    trainer = Trainer(job, world)
    state = [master.tensors() for master in trainer.engine.optimizer.masters]
    iterations, times = trainer.iterations(), {}

    def timed(name: str, action: Callable[[], object]) -> None:
        start = time.perf_counter()
        action()
        times.setdefault(name, []).append(time.perf_counter() - start)

    for number in range(rounds):
        timed("a step alone", lambda: next(iterations))
        timed("megatron3d's stall", trainer.save)
        timed("the step after it", lambda: next(iterations))
        timed("the rest of the write", trainer.saves.finish)
        path = folder / f"state{number}.pt"
        timed("torch.save and fsync", lambda path=path: torch_save(state, path))
        path.unlink()
    size = sum(tensor.nbytes for each in state for tensor in each.values())
    print(f"GPT-2 124M with Adam's moments, {size / 1e9:.2f} GB on {world.device}")
    for name, seconds in times.items():
        print(f"{name:24}{median(seconds):7.3f} s ({min(seconds):.3f} to {max(seconds):.3f})")
    pairs = zip(times["megatron3d's stall"], times["torch.save and fsync"], strict=True)
    ratios = sorted(ours / theirs for ours, theirs in pairs)
    print(f"stall / torch.save: {median(ratios):.3f} ({ratios[0]:.3f} to {ratios[-1]:.3f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default=".", help="on the disk to measure")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        request = read_request([*GPT2.split(), "--save", f"{folder}/run"], {})
        run_job(request, lambda job, world: compare(job, world, Path(folder), options.rounds))


if __name__ == "__main__":
    main()
