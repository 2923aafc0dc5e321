"""The last layers of post-training. Each gives its summed loss, and tallies what it saw."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from megatron.config.model import ModelConfig
from megatron.config.posttrain import PolicyConfig
from megatron.model.batch import MicroBatch, unmasked_tokens
from megatron.model.gpt import Head, gpt
from megatron.model.norm import Norm
from megatron.model.spec import LayerContext, PipeModel
from megatron.parallel.vocabulary import cross_entropy
from megatron.parallel.weight import Placement, Weight
from megatron.pipeline.loss import TOKENS_AT_ONCE
from megatron.posttrain import losses
from megatron.posttrain.rows import Rows, last_positions, targets_of
from megatron.posttrain.tally import Tally


@dataclass(frozen=True, kw_only=True)
class Annotated(Rows):
    """With what other passes found, by name. Only the last stage has and needs that."""

    notes: dict[str, Tensor]

    @classmethod
    def of(cls, batch: MicroBatch, **notes: Tensor) -> "Annotated":
        fields = {each.name: getattr(batch, each.name) for each in dataclasses.fields(MicroBatch)}
        return cls(**fields, targets=targets_of(batch), notes=notes)


def log_probabilities(head: nn.Module, x: Tensor, batch: MicroBatch) -> Tensor:
    """Of the targets, and 0 elsewhere. Only the targets get logits."""
    assert isinstance(head, Head)
    targets, mask = targets_of(batch), batch.loss_mask
    size = TOKENS_AT_ONCE["cpu" if x.is_cpu else "cuda"]
    parts = (_at(targets, each)[None].split(size, 1) for each in (x, batch.labels))
    found = [
        cross_entropy(head.logits(rows), ids, head.words.placement, head.group)[0]
        for rows, ids in zip(*parts, strict=True)
    ]
    return mask.new_zeros(mask.numel()).index_copy(0, targets, -torch.cat(found)).view_as(mask)


def _at(targets: Tensor, values: Tensor) -> Tensor:
    """From [row, position, ...] to [target, ...]. A mask would make the host wait for the GPU."""
    return values.flatten(0, 1).index_select(0, targets)


def values(head: nn.Module, x: Tensor, batch: MicroBatch) -> Tensor:
    """What a reward model or a critic makes of the text up to each position."""
    assert isinstance(head, ScoreHead)
    normed, _ = head.norm(x)
    return (normed.float() * head.score.float()).sum(-1)


def scores(head: nn.Module, x: Tensor, batch: MicroBatch) -> Tensor:
    """[row]: the value at each row's last token."""
    return values(head, x, batch).gather(1, last_positions(batch)[:, None])[:, 0]


class AnswerHead(Head):
    """Spares the prompts their logits. On a GPU the host would have to wait to learn how many."""

    def forward(self, x: Tensor, batch: MicroBatch) -> Tensor:
        return -log_probabilities(self, x, batch).sum() if x.is_cpu else super().forward(x, batch)


class ScoreHead(nn.Module):
    def __init__(
        self, config: ModelConfig, vocab_size: int, context: LayerContext, setting: Any
    ) -> None:
        super().__init__()
        self.norm, self.setting, self.tally = Norm.of(config), setting, Tally()
        # No ranking loss fixes the scores' mean, so it must start well within PPO's clipping.
        shape, std = (1, config.hidden_size), config.init_method_std / config.hidden_size**0.5
        self.score = Weight.declare(Placement.replicated(shape), std=std)


class WordHead(Head):
    def __init__(
        self, config: ModelConfig, vocab_size: int, context: LayerContext, setting: Any
    ) -> None:
        super().__init__(config, vocab_size, context)
        self.setting, self.tally = setting, Tally()


class RewardHead(ScoreHead):
    """Rows alternate chosen and rejected."""

    setting: str

    def forward(self, x: Tensor, batch: MicroBatch) -> Tensor:
        each, last = values(self, x, batch), last_positions(batch)
        chosen, rejected = each.gather(1, last[:, None]).view(-1, 2).T
        self.tally.add(accuracy=chosen > rejected, chosen_score=chosen, rejected_score=rejected)
        self.tally.add(tokens_per_sample=_tokens_a_pair(batch))
        if self.setting == "tokens":
            return losses.tokenwise_ranking_loss(each, batch.tokens, last).sum()
        return losses.ranking_loss(chosen - rejected).sum()


class DpoHead(WordHead):
    """Rafailov et al., 2023. The setting is beta."""

    setting: float

    def forward(self, x: Tensor, batch: MicroBatch) -> Tensor:
        assert isinstance(batch, Annotated)
        gains = (log_probabilities(self, x, batch) - batch.notes["reference"]).sum(1)
        margins = self.setting * (gains[0::2] - gains[1::2])
        self.tally.add(
            accuracy=margins > 0, margin=margins, tokens_per_sample=_tokens_a_pair(batch)
        )
        return losses.ranking_loss(margins).sum()


class ActorHead(WordHead):
    """A batch with a `weight` is plain text of the pretraining mix."""

    setting: PolicyConfig

    def forward(self, x: Tensor, batch: MicroBatch) -> Tensor:
        assert isinstance(batch, Annotated)
        now, notes = log_probabilities(self, x, batch), batch.notes
        if "weight" in notes:
            self.tally.add(unsup_loss=-_at(batch.targets, now))
            return -now.sum() * notes["weight"]
        log_ratio, clip = _at(batch.targets, now - notes["old"]), self.setting.clip_ratio
        self.tally.add(ratio=log_ratio.exp(), clip_fraction=log_ratio.expm1().abs() > clip)
        return losses.actor_loss(log_ratio, _at(batch.targets, notes["advantages"]), clip).sum()


class CriticHead(ScoreHead):
    setting: PolicyConfig

    def forward(self, x: Tensor, batch: MicroBatch) -> Tensor:
        assert isinstance(batch, Annotated)
        old, clip = batch.notes["values"], self.setting.clip_value
        each = losses.critic_loss(
            values(self, x, batch), old, old + batch.notes["advantages"], clip
        )
        self.tally.add(critic_loss=_at(batch.targets, each))
        return (each * batch.loss_mask).sum()


def _tokens_a_pair(batch: MicroBatch) -> Tensor:
    """Without padding."""
    return (last_positions(batch) + 1).view(-1, 2).sum(1)


def pairs(batch: MicroBatch) -> Tensor:
    return batch.loss_mask.new_full((), len(batch.tokens) // 2)


def answer_tokens(batch: MicroBatch) -> Tensor:
    is_text = isinstance(batch, Annotated) and "weight" in batch.notes
    return unmasked_tokens(batch) * (not is_text)


def with_head(
    config: ModelConfig,
    length: int,
    head: type[ScoreHead | WordHead],
    setting: object,
    denominator: Callable[[MicroBatch], Tensor],
) -> PipeModel:
    """A pretrained GPT, whose config knows its vocabulary, with another last layer."""
    changes = {} if issubclass(head, WordHead) else {"flops": None}
    build = partial(head, setting=setting)
    return _ending_in(build, config, length, tokenwise=False, denominator=denominator, **changes)


def with_answer_head(config: ModelConfig, length: int) -> PipeModel:
    return _ending_in(AnswerHead, config, length)


def _ending_in(
    head: Callable[..., nn.Module], config: ModelConfig, length: int, **changes: Any
) -> PipeModel:
    vocab_size = config.vocab_rows(0)
    model = gpt(config, vocab_size, length)
    *body, last = model.layers
    last = dataclasses.replace(last, build=partial(head, config, vocab_size), **changes)
    return dataclasses.replace(model, layers=(*body, last))
