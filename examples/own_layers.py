"""Trains a GPT with an adapter of our own before the head, and a loss of our own after it.

It takes the flags of pretrain_gpt.py, so it runs under any layout:

    python examples/own_layers.py --nproc 2 --pipeline-model-parallel-size 2
"""

import dataclasses
import sys

import torch.nn.functional as F
from torch import Tensor, nn

import megatron

HIDDEN, VOCABULARY = 64, 256
FLAGS = f"""
    --num-layers 2 --hidden-size {HIDDEN} --num-attention-heads 4 --mock-data
    --vocab-size {VOCABULARY} --seq-length 32 --max-position-embeddings 32 --micro-batch-size 2
    --global-batch-size 8 --train-iters 10 --lr 1e-3 --log-interval 5 --eval-iters 1
"""


class Adapter(nn.Module):
    def __init__(self, context: megatron.LayerContext) -> None:
        super().__init__()
        self.down, self.up = nn.Linear(HIDDEN, 8), nn.Linear(8, HIDDEN)

    def forward(self, x: Tensor, batch: megatron.MicroBatch) -> Tensor:
        return x + self.up(F.gelu(self.down(x)))


class SmoothedHead(nn.Module):
    def __init__(self, context: megatron.LayerContext) -> None:
        super().__init__()
        self.norm, self.words = nn.LayerNorm(HIDDEN), nn.Linear(HIDDEN, VOCABULARY)

    def forward(self, x: Tensor, batch: megatron.MicroBatch) -> Tensor:
        """The sum over this micro-batch. The trainer divides by the global batch's tokens."""
        logits = self.words(self.norm(x)).float().transpose(1, 2)
        losses = F.cross_entropy(logits, batch.labels, reduction="none", label_smoothing=0.1)
        return (losses * batch.loss_mask).sum()


def customize(gpt: megatron.PipeModel) -> megatron.PipeModel:
    *body, _ = gpt.layers
    ours = megatron.LayerSpec("adapter", Adapter), megatron.LayerSpec("head", SmoothedHead)
    return dataclasses.replace(gpt, layers=(*body, *ours))


if __name__ == "__main__":
    megatron.pretrain([*FLAGS.split(), *sys.argv[1:]], customize=customize)
