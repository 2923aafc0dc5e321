"""Trains on CPU ranks, and writes each iteration's losses and gradient norm to SAVE/log.jsonl.

It saves its first weights in SAVE/initial, and `--save-iteration` in SAVE/FORMAT for each of its
`--formats`.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from tests.megatron_core.trainer.arguments import parse
from tests.megatron_core.trainer.checkpointing import save
from tests.megatron_core.trainer.data import micro_batches, training_set
from tests.megatron_core.trainer.layers import layer_spec
from tests.megatron_core.trainer.on_cpu import use_cpu
from tests.megatron_core.trainer.training import Trainer


def pretrain(rank, args, options, rendezvous):
    dist.init_process_group("gloo", rendezvous, rank=rank, world_size=args.world_size)
    specs = layer_spec(args), layer_spec(args, has_experts=False)
    trainer, dataset = Trainer(args, *specs), training_set(args)
    batches = [micro_batches(args, dataset) for _ in trainer.chunks]
    save(trainer, 0, Path(args.save, "initial"), "torch")
    for iteration in range(1, args.train_iters + 1):
        loss, norm = trainer.step(batches)
        scale = trainer.optimizer.get_loss_scale().item()
        balancing = trainer.balancing_losses()
        if rank == args.world_size - 1:
            row = {"iteration": iteration, "loss": loss, "grad_norm": norm, "loss_scale": scale}
            with Path(args.save, "log.jsonl").open("a") as log:
                print(json.dumps(row | {"balancing": balancing}, default=float), file=log)
        if iteration == options.save_iteration:
            for form in options.formats:
                save(trainer, iteration, Path(args.save, form), form)
    dist.destroy_process_group()


def main():
    use_cpu()
    np.product = np.prod  # Version 0.13 was written for NumPy 1.
    torch.set_num_threads(1)
    args, options = parse([*sys.argv[1:], "--use-cpu-initialization"])
    with tempfile.TemporaryDirectory() as folder:
        shared = args, options, f"file://{folder}/store"
        torch.multiprocessing.start_processes(pretrain, shared, options.nproc, start_method="fork")


if __name__ == "__main__":
    main()
