"""The actor answers its prompts with the very layers that train."""

from collections.abc import Sequence

import torch

from megatron.config.inference import SamplingConfig
from megatron.config.posttrain import PpoConfig
from megatron.data.tokenizer import Tokenizer
from megatron.engine.engine import Engine
from megatron.inference.generation import Generator, Prompt
from megatron.model.batch import MicroBatch
from megatron.posttrain.lora import merged
from megatron.posttrain.rows import coded, last_positions, micro_batch, padded
from megatron.pretrained.hf.generation_config import stop_tokens


def roll_out(
    actor: Engine, batches: Sequence[MicroBatch], config: PpoConfig, tokenizer: Tokenizer
) -> list[list[MicroBatch]]:
    """Each prompt with its answer as the targets, as the micro-batches of each update.

    The weights are gathered once, so only EP makes a replica wait for another while it generates.
    """
    policy, length = config.policy, config.batch.seq_length
    _, most = policy.lengths(length)
    prompts = [
        Prompt(ids[: last + 1], batch.first_sample + row, most)
        for batch in batches
        for row, (ids, last) in enumerate(
            zip(batch.tokens.tolist(), last_positions(batch).tolist(), strict=True)
        )
    ]
    ends = stop_tokens(tokenizer)
    # The update assumes that the answers were drawn from the actor's own distribution.
    generator = Generator(actor, SamplingConfig(), config.run.seed, ends, as_in_training=True)
    size = policy.per_device_generation_batch_size
    with actor.state.gathered(), merged(layer.module for layer in actor.layers):
        answers = [
            each
            for n in range(0, len(prompts), size)
            for each in generator.complete(prompts[n : n + size])
        ]
    actor.decode_graphs.agree()
    rows = [
        coded([*prompt.ids, *answer.ids], [range(len(prompt.ids), length)])
        for prompt, answer in zip(prompts, answers, strict=True)
    ]
    samples = config.batch.micro_batch_size
    updates, size = policy.generation_batches, config.batch.full_size
    # A round's rows are numbered update by update, so that no layout changes a row's number.
    first = batches[0].first_sample // (updates * size) * (updates * size)
    table = torch.from_numpy(padded(rows, length)).view(len(batches), samples, -1, length)
    return [
        [
            micro_batch(
                codes,
                first + (batch.first_sample - first) // updates + update * size,
                actor.world.device,
                is_packed=False,
            )
            for batch, codes in zip(batches, of_update, strict=True)
        ]
        for update, of_update in enumerate(table.unbind(2))
    ]
