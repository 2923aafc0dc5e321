"""Continues a batch of prompts, a token at a time, with a KV cache."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from megatron.config.inference import SamplingConfig
from megatron.inference.runner import Runner, shared
from megatron.inference.sampling import choose, draws
from megatron.model.batch import MicroBatch
from megatron.model.cache import KVCache
from megatron.model.gpt import Head


class Prompt(NamedTuple):
    ids: Sequence[int]
    #: Fixes its random draws, whichever batch or rank it lands in.
    number: int
    most_new_tokens: int


@dataclass
class Completion:
    #: With the end token, if one came.
    ids: list[int] = field(default_factory=list)
    has_ended: bool = False


@dataclass(frozen=True)
class Generator:
    """All ranks of a replica make the same calls, and get the same results."""

    runner: Runner
    sampling: SamplingConfig
    seed: int
    end_tokens: Collection[int]

    def complete(
        self,
        prompts: Sequence[Prompt],
        is_enough: Callable[[int, Completion], bool] = lambda row, completion: False,
    ) -> list[Completion]:
        """`is_enough` sees each row after each of its tokens, and may end it early."""
        completions = [Completion() for _ in prompts]
        open_rows = [row for row, prompt in enumerate(prompts) if prompt.most_new_tokens > 0]
        if not open_rows:
            return completions
        device, cache = self.runner.world.device, KVCache()
        # Padded on the left, so that all rows go on in the same column.
        width = max(len(prompt.ids) for prompt in prompts)
        pads = torch.tensor([[width - len(prompt.ids)] for prompt in prompts], device=device)
        rows = [[0] * (width - len(prompt.ids)) + list(prompt.ids) for prompt in prompts]
        tokens = torch.tensor(rows, device=device)
        # A row that is done must not run off a table of positions.
        last = torch.tensor([[len(p.ids) + max(p.most_new_tokens - 2, -1)] for p in prompts])
        while open_rows:
            batch = _batch(tokens, pads, last.to(device), cache)
            step = cache.length + tokens.shape[1] - width
            uniform = draws(self.seed, [prompt.number for prompt in prompts], step, device)
            chosen = self._next_tokens(batch, uniform)
            cache.length += tokens.shape[1]
            tokens, ids = chosen[:, None], chosen.tolist()
            for row in list(open_rows):
                completion = completions[row]
                completion.ids.append(ids[row])
                completion.has_ended = ids[row] in self.end_tokens
                is_full = len(completion.ids) == prompts[row].most_new_tokens
                if is_enough(row, completion) or completion.has_ended or is_full:
                    open_rows.remove(row)
        return completions

    def _next_tokens(self, batch: MicroBatch, uniform: Tensor) -> Tensor:
        def readout(head: nn.Module, x: Tensor, _: MicroBatch) -> Tensor:
            assert isinstance(head, Head)
            return choose(head.whole_logits(x[:, -1:])[:, 0], self.sampling, uniform)

        outputs = self.runner.outputs([batch], readout)
        return shared(outputs, batch.tokens.new_zeros(len(uniform)), self.runner.world)


def _batch(tokens: Tensor, pads: Tensor, last_position: Tensor, cache: KVCache) -> MicroBatch:
    """The padding is a document of its own, which the prompt cannot see."""
    columns = torch.arange(cache.length + tokens.shape[1], device=tokens.device)
    positions = (columns[cache.length :] - pads).clamp(min=0).minimum(last_position)
    document_start = torch.where(columns < pads, 0, pads).int()
    unused = torch.zeros_like(tokens, dtype=torch.float32)
    return MicroBatch(tokens, tokens, unused, positions, document_start, 0, cache)
