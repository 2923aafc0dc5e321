"""How likely a model finds given tokens, and a long text's windows."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from megatron.config.divisors import round_up
from megatron.engine.engine import Engine
from megatron.model.batch import MicroBatch
from megatron.model.gpt import Head

Ids = Sequence[int] | NDArray[np.integer]

_LOGITS_AT_ONCE = 512
#: Keeps a pipeline full for most of a round.
_MICRO_BATCHES_A_STAGE = 4


class Span(NamedTuple):
    """A text whose last `scored` tokens are predicted, each from all that are before it."""

    ids: Ids
    scored: int


class Score(NamedTuple):
    """How likely the model finds a span's scored tokens."""

    log_probability: float
    #: Whether greedy generation would have given just these tokens.
    is_greedy: bool


def windows(ids: Ids, length: int, stride: int) -> Iterator[Span]:
    """Each token but the first is scored once, after at least `length - stride` others."""
    done = 1
    while done < len(ids):
        end = min(len(ids), done + stride if done > 1 else length + 1)
        yield Span(ids[max(0, end - length - 1) : end], end - done)
        done = end


@dataclass(frozen=True)
class Scorer:
    """Scores spans with a model. All ranks make the same calls, and get the same results."""

    engine: Engine
    micro_batch_size: int

    def scores(self, spans: Iterable[Span]) -> Iterator[Score]:
        world, spans = self.engine.world, iter(spans)
        batches = world.dp_group.size * world.pp_group.size * _MICRO_BATCHES_A_STAGE
        limit = self.engine.spec.config.model.longest_short_text or math.inf
        while taken := list(itertools.islice(spans, batches * self.micro_batch_size)):
            # A pass has one of LongRoPE's two sets of factors, so its texts must agree.
            for is_long, alike in itertools.groupby(taken, lambda span: len(span.ids) - 1 > limit):
                yield from self._round(list(alike), is_long)

    def _round(self, spans: list[Span], is_long: bool) -> Iterator[Score]:
        world = self.engine.world
        # All replicas make as many passes, since under ZeRO-3 they fetch weights together.
        filling = -len(spans) % (self.micro_batch_size * world.dp_group.size)
        filled = spans + [Span([0, 0], 0)] * filling
        places = torch.arange(len(filled)).view(-1, world.dp_group.size, self.micro_batch_size)
        own = places[:, world.dp_group.rank]
        batches = [self._batch([filled[n] for n in each], is_long) for each in own.tolist()]
        results = torch.zeros(len(filled), 2, dtype=torch.float64)
        if (outputs := self.engine.outputs(batches, _sums)) and world.tp_group.rank == 0:
            results[own.flatten()] = torch.cat(outputs).cpu()
        for total, misses in world.control.all_reduce(results)[: len(spans)].tolist():
            yield Score(total, not misses)

    def _batch(self, spans: list[Span], is_long: bool) -> MicroBatch:
        """Padded on the right, which causal attention never looks at."""
        world = self.engine.world
        multiple = math.lcm(world.tp_group.size, self.engine.spec.config.parallel.length_multiple)
        length = round_up(max(len(span.ids) for span in spans) - 1, multiple)
        text = np.zeros((len(spans), length + 1), np.int64)
        mask, positions = np.zeros_like(text[:, 1:], np.float32), np.zeros_like(text[:, 1:])
        for row, (ids, scored) in enumerate(spans):
            end = len(ids) - 1
            text[row, : end + 1], mask[row, end - scored : end] = ids, 1
            positions[row, :end] = np.arange(end)
        fields = text[:, :-1], text[:, 1:], mask, positions
        tokens, labels, *rest = (torch.tensor(each, device=world.device) for each in fields)
        return MicroBatch(tokens, labels, rest[0], rest[1], None, 0, is_long=is_long)


def _sums(head: nn.Module, x: Tensor, batch: MicroBatch) -> Tensor:
    """For each row, the scored tokens' log-probability, and how many were not the likeliest."""
    assert isinstance(head, Head)
    sums = x.new_zeros(len(x), 2, dtype=torch.float64)
    for places in batch.loss_mask.nonzero().split(_LOGITS_AT_ONCE):
        if len(places):
            rows, columns = places.T
            logits = head.whole_logits(x[rows, columns][None])[0].float()
            labels = batch.labels[rows, columns]
            chosen = logits.gather(1, labels[:, None])[:, 0]
            # Of logits that tie, as they often do in 16 bits, only the first is greedy.
            terms = chosen - logits.logsumexp(-1), logits.argmax(-1) != labels
            sums.index_add_(0, rows, torch.stack([term.double() for term in terms], 1))
    return sums
