"""A run's data, opened without its model or its ranks."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from megatron.config.errors import UserError
from megatron.config.job import Request
from megatron.config.training import TrainConfig
from megatron.data.corpus import Corpus
from megatron.data.mock import MockStream
from megatron.data.sampler import rank_items
from megatron.data.tokenizer import Tokenizer
from megatron.pretrained.inheritance import choose_tokenizer
from megatron.training.algorithm import PRETRAINING, Recipe
from megatron.training.batch_schedule import BatchSchedule
from megatron.training.job import sample_targets
from megatron.training.start import find_progress, with_resumed_defaults


@dataclass(frozen=True)
class Replay:
    """The batches that a run has trained on, or will."""

    request: Request[TrainConfig]
    tokenizer: Tokenizer
    batch_schedule: BatchSchedule
    corpus: Corpus

    @classmethod
    def open(cls, request: Request[TrainConfig], recipe: Recipe = PRETRAINING) -> Self:
        """Builds the same indexes as the run itself."""
        config = with_resumed_defaults(request.config, request.topology.dp, is_restart=True)
        tokenizer = choose_tokenizer(config)
        resume = find_progress(config, tokenizer)
        batch_schedule = resume.batch_schedule.continued(config.batch, request.topology.dp)
        targets = sample_targets(config, batch_schedule)
        recipe.check_data(config, tokenizer, targets)
        corpus = recipe.open_data(config, tokenizer, resume, targets)
        return cls(request, tokenizer, batch_schedule, corpus)

    def batch(self, iteration: int) -> NDArray[np.int64]:
        """The global batch: [sample, position + 1]."""
        stream, last = self.corpus.train, self.batch_schedule.last_iteration
        if stream is None:
            raise UserError("these flags train on nothing. Drop --eval-only, or lengthen the run.")
        if iteration > last:
            raise UserError(f"--iteration is {iteration}, but the run ends with {last}.")
        if not self.batch_schedule.knows(iteration):
            raise UserError(
                f"Megatron trained iteration {iteration} with batch sizes that its checkpoint does "
                "not record. Choose a later one."
            )
        span, samples = self.batch_schedule.span(iteration), self.batch_schedule.samples(iteration)
        if isinstance(stream, MockStream):  # It has no history to tell it an earlier length.
            stream = replace(stream, seq_length=span.seq_length)
        of_ranks = [
            rank_items(
                stream,
                self.request.config.data.dataloader_type,
                consumed=samples.start,
                global_batch_size=len(samples),
                micro_batch_size=span.micro_batch_size,
                data_parallel_size=span.data_parallel_size,
                data_parallel_rank=rank,
            )
            for rank in range(span.data_parallel_size)
        ]
        return stream.read(np.stack(of_ranks, axis=1).reshape(-1))
