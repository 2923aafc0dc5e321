"""Continues a batch of prompts, a token at a time, with a KV cache."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from megatron.config.inference import SamplingConfig
from megatron.inference.runner import Runner, shared
from megatron.inference.sampling import choose, draws, penalize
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
        for ids in self._tokens(prompts):
            for row in list(open_rows):
                completion = completions[row]
                completion.ids.append(ids[row])
                completion.has_ended = ids[row] in self.end_tokens
                is_full = len(completion.ids) == prompts[row].most_new_tokens
                if is_enough(row, completion) or completion.has_ended or is_full:
                    open_rows.remove(row)
            if not open_rows:
                break
        return completions

    def _tokens(self, prompts: Sequence[Prompt]) -> Iterator[list[int]]:
        """Every row's next token, step after step."""
        world, numbers = self.runner.world, [prompt.number for prompt in prompts]
        width = max(len(prompt.ids) for prompt in prompts)
        longest = width + max(prompt.most_new_tokens for prompt in prompts) - 1
        cache = KVCache(width, longest, world.device)
        prefill, decode = _batches(prompts, cache, world.device)
        # A row that is done must not run off a table of positions.
        last = decode.positions.new_tensor([[max(p.most_new_tokens - 1, 0)] for p in prompts])
        last += decode.positions
        tokens = decode.tokens[:, 0]
        penalty = self.sampling.repetition_penalty or 1
        seen = _unpadded(prompts, world.device) if penalty != 1 else None
        for step, logits in enumerate(self._passes(prefill, decode, cache)):
            if seen is not None:
                seen = torch.cat([seen, tokens[:, None]], 1) if step else seen
                logits = [penalize(each, seen, penalty) for each in logits]
            chosen = [self._choose(each, numbers, step) for each in logits]
            shared(chosen, tokens.zero_(), world)
            decode.positions.add_(1).clamp_(max=last)
            cache.advance(1 if step else width)
            yield tokens.tolist()

    def _passes(
        self, prefill: MicroBatch, decode: MicroBatch, cache: KVCache
    ) -> Iterator[list[Tensor]]:
        yield self.runner.outputs([prefill], _last_logits)
        forward = partial(self.runner.outputs, [decode], _last_logits)
        while passes := cache.reserve():
            yield from self.runner.decode_graphs.repeat(forward, passes)

    def _choose(self, logits: Tensor, numbers: list[int], step: int) -> Tensor:
        if self.sampling.is_greedy:
            return logits.argmax(-1)
        return choose(logits, self.sampling, draws(self.seed, numbers, step, logits.device))


def _batches(
    prompts: Sequence[Prompt], cache: KVCache, device: torch.device
) -> tuple[MicroBatch, MicroBatch]:
    """That of the prompts, and one of their last column, which each step changes in place.

    They are padded on the left, so that all rows go on in the same column. The padding is a
    document of its own, which the prompt cannot see.
    """
    width = max(len(prompt.ids) for prompt in prompts)
    padding = [width - len(prompt.ids) for prompt in prompts]
    rows = [[0] * pad + list(prompt.ids) for pad, prompt in zip(padding, prompts, strict=True)]
    tokens, pads = torch.tensor(rows, device=device), torch.tensor(padding, device=device)[:, None]
    columns = torch.arange(width, device=device)
    positions, starts = (columns - pads).clamp(min=0), torch.where(columns < pads, 0, pads).int()

    def batch(tokens: Tensor, positions: Tensor, starts: Tensor | None) -> MicroBatch:
        unused = torch.zeros_like(tokens, dtype=torch.float32)
        return MicroBatch(tokens, tokens, unused, positions, starts, 0, cache)

    prefill = batch(tokens, positions, starts if any(padding) else None)
    return prefill, batch(torch.zeros_like(pads), width - 1 - pads, pads.int())


def _unpadded(prompts: Sequence[Prompt], device: torch.device) -> Tensor:
    """Each prompt's ids. A short row repeats its first, so that it gains no other."""
    width = max(len(prompt.ids) for prompt in prompts)
    rows = [[ids[0]] * (width - len(ids)) + list(ids) for ids, *_ in prompts]
    return torch.tensor(rows, device=device)


def _last_logits(head: nn.Module, x: Tensor, _: MicroBatch) -> Tensor:
    assert isinstance(head, Head)
    return head.whole_logits(x[:, -1:])[:, 0]
