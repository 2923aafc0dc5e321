"""The peers' model and data: GPT-2 as a careful PyTorch user would write it."""

import itertools
from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.training.scenarios import Scenario

LEARNING_RATE, WEIGHT_DECAY, CLIP = 1e-4, 0.01, 1.0


def padded_vocabulary(scenario: Scenario) -> int:
    return -(-scenario.vocabulary // 128) * 128


class Embedding(nn.Module):
    def __init__(self, scenario: Scenario) -> None:
        super().__init__()
        self.words = nn.Embedding(padded_vocabulary(scenario), scenario.hidden)
        self.positions = nn.Parameter(0.02 * torch.randn(scenario.length, scenario.hidden))
        self.dropout = nn.Dropout(scenario.dropout)
        nn.init.normal_(self.words.weight, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.dropout(self.words(tokens) + self.positions)


class Block(nn.Module):
    def __init__(self, scenario: Scenario) -> None:
        super().__init__()
        hidden, self.head_size = scenario.hidden, scenario.hidden // scenario.heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(hidden), nn.LayerNorm(hidden)
        self.qkv, self.output = nn.Linear(hidden, 3 * hidden), nn.Linear(hidden, hidden)
        self.up, self.down = nn.Linear(hidden, 4 * hidden), nn.Linear(4 * hidden, hidden)
        self.dropout = nn.Dropout(scenario.dropout)
        if scenario.compiles_blocks:
            self.compile(dynamic=False)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (-1, 3, self.head_size))
        heads = (part.transpose(1, 2) for part in qkv.unbind(3))
        mixed = F.scaled_dot_product_attention(*heads, dropout_p=self.dropout.p, is_causal=True)
        x = x + self.dropout(self.output(mixed.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.down(F.gelu(self.up(self.mlp_norm(x)), approximate="tanh")))


class Head(nn.Module):
    def __init__(self, scenario: Scenario) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(scenario.hidden)
        self.words = nn.Linear(scenario.hidden, padded_vocabulary(scenario), bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.words(self.norm(x))


class Gpt(nn.Module):
    def __init__(self, scenario: Scenario) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = Embedding(scenario), Head(scenario)
        self.blocks = nn.Sequential(*(Block(scenario) for _ in range(scenario.layers)))
        self.head.words.weight = self.embedding.words.weight

    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        return self.loss(self.blocks(self.embedding(tokens)), labels)

    def loss(self, x: Tensor, labels: Tensor) -> Tensor:
        return cross_entropy(self.head(x), labels)


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def adamw(parameters: Iterator[nn.Parameter]) -> torch.optim.AdamW:
    return torch.optim.AdamW(parameters, LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)


def batches(
    scenario: Scenario, replica: int = 0, replicas: int = 1
) -> Iterator[list[tuple[Tensor, Tensor]]]:
    """Each step's (tokens, labels) micro-batches for one replica, from the token file."""
    text = np.memmap(scenario.data.with_suffix(".bin"), np.uint16, "r")
    random, length = np.random.default_rng(replica), scenario.length
    for _ in itertools.count():
        starts = random.integers(len(text) - length, size=scenario.batch // replicas)
        rows = torch.from_numpy(np.stack([text[at : at + length + 1] for at in starts]).astype(int))
        parts = rows.to(scenario.device).split(scenario.micro_batch)
        yield [(part[:, :-1].contiguous(), part[:, 1:].contiguous()) for part in parts]
