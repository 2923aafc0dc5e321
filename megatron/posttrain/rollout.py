"""The actor answers its prompts with the very layers that train."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import NamedTuple

import torch

from megatron.config.posttrain import RlConfig
from megatron.data.tokenizer import Tokenizer
from megatron.engine.engine import Engine
from megatron.inference.generation import Generator, Prompt
from megatron.model.batch import MicroBatch
from megatron.model.compaction import Compaction, compact_order
from megatron.posttrain.lora import merged
from megatron.posttrain.questions import Asked, Question
from megatron.posttrain.rows import Rows, coded, last_positions, micro_batch, padded, upload
from megatron.pretrained.hf.generation_config import stop_tokens

#: A compaction that keeps more of the positions spares less than its copies cost.
_MOST_KEPT = 7 / 8


class Rollout(NamedTuple):
    """A prompt with the answer that was drawn."""

    #: Its row in the stream of prompts, which no layout changes.
    number: int
    question: Question | None
    prompt: Sequence[int]
    #: With the end token, if one came.
    answer: list[int]
    has_ended: bool

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.answer)


@dataclass(frozen=True, kw_only=True)
class Answered(Rows):
    """A micro-batch of prompts, with their answers as the targets."""

    rollouts: Sequence[Rollout]


#: This rank's micro-batches for each update of a round.
Round = list[list[Answered]]


def roll_out(
    actor: Engine, batches: Sequence[MicroBatch], config: RlConfig, tokenizer: Tokenizer
) -> Round:
    rollouts = _drawn(actor, batches, config, tokenizer)
    updates, size = config.policy.generation_batches, config.batch.full_size
    # A round's rows are numbered update by update, so that no layout changes a row's number.
    first = rollouts[0].number // (updates * size) * (updates * size)
    first += (rollouts[0].number - first) // updates
    return [
        _micro_batches(rollouts[update::updates], first + update * size, config, actor)
        for update in range(updates)
    ]


def _drawn(
    actor: Engine, batches: Sequence[MicroBatch], config: RlConfig, tokenizer: Tokenizer
) -> list[Rollout]:
    """The weights are gathered once, so only EP makes a replica wait for another meanwhile."""
    policy, prompts, questions = config.policy, list[Prompt](), list[Question | None]()
    _, most = policy.lengths(config.batch.seq_length)
    for batch in batches:
        assert isinstance(batch, Asked)
        rows = enumerate(zip(batch.tokens.tolist(), last_positions(batch).tolist(), strict=True))
        prompts += (
            Prompt(ids[: last + 1], batch.first_sample + n, most) for n, (ids, last) in rows
        )
        questions += batch.questions
    generator = Generator(
        actor,
        policy.sampling,
        config.run.seed,
        stop_tokens(tokenizer),
        as_in_training=True,
        most_rows=policy.per_device_generation_batch_size,
    )
    with actor.state.gathered() as copies, merged((each.module for each in actor.layers), copies):
        answers = generator.complete(prompts)
    actor.decode_graphs.agree()
    return [
        Rollout(prompt.number, question, prompt.ids, answer.ids, answer.has_ended)
        for prompt, question, answer in zip(prompts, questions, answers, strict=True)
    ]


def _micro_batches(
    rollouts: list[Rollout], first_sample: int, config: RlConfig, actor: Engine
) -> list[Answered]:
    """Like rows go together, unless experts are balanced over neighbouring rows."""
    if config.model.balanced_samples == 1:
        rollouts = sorted(rollouts, key=lambda each: each.length)
    if actor.spec.can_compact:
        groups = defaultdict[tuple[int, ...], list[Rollout]](list)
        for each in rollouts:
            groups[tuple(each.prompt)].append(each)
        rollouts = list(itertools.chain(*groups.values()))
    size, device = config.batch.micro_batch_size, actor.world.device
    return [
        _answered(rollouts[start : start + size], first_sample + start, device)
        for start in range(0, len(rollouts), size)
    ]


def _answered(rollouts: list[Rollout], first_sample: int, device: torch.device) -> Answered:
    texts = [[*each.prompt, *each.answer] for each in rollouts]
    prompts = [len(each.prompt) for each in rollouts]
    rows = [coded(ids, [range(start, len(ids))]) for ids, start in zip(texts, prompts, strict=True)]
    codes = torch.from_numpy(padded(rows, max(map(len, rows))))
    batch = micro_batch(codes, first_sample, device, is_packed=False)
    values = {each.name: getattr(batch, each.name) for each in fields(Rows)}
    # A prompt's last token has a target, so it must count once for each answer.
    order = compact_order(texts, [length - 1 for length in prompts])
    if len(order[0]) <= _MOST_KEPT * codes.numel():
        values["compaction"] = Compaction(*(upload(torch.from_numpy(x), device) for x in order))
    return Answered(**values, rollouts=rollouts)
