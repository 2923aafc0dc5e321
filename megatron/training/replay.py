"""A run's data, opened without its model or its ranks."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from megatron.config.errors import UserError
from megatron.config.flags.command_line import Request
from megatron.config.training import TrainConfig
from megatron.data.corpus import Corpus
from megatron.data.sampler import rank_items
from megatron.data.tokenizer import Tokenizer
from megatron.pretrained.inheritance import choose_tokenizer
from megatron.training.batch_schedule import BatchSchedule
from megatron.training.job import open_data
from megatron.training.resume import ResumePoint, find_resume_point, with_resumed_batch_size

OpenData = Callable[[TrainConfig, Tokenizer, ResumePoint, BatchSchedule], Corpus]


@dataclass(frozen=True)
class Replay:
    request: Request
    tokenizer: Tokenizer
    batch_schedule: BatchSchedule
    corpus: Corpus

    @classmethod
    def open(cls, request: Request, open_corpus: OpenData = open_data) -> Self:
        """Builds the same indexes as the run itself."""
        config = with_resumed_batch_size(request.config, request.topology.dp, is_restart=False)
        tokenizer = choose_tokenizer(config)
        without_moments = replace(config.checkpoint, no_load_optim=True)
        resume = find_resume_point(replace(config, checkpoint=without_moments), tokenizer)
        batch_schedule = resume.batch_schedule.continued(config.batch, request.topology.dp)
        corpus = open_corpus(config, tokenizer, resume, batch_schedule)
        return cls(request, tokenizer, batch_schedule, corpus)

    def batch(self, iteration: int) -> NDArray[np.int64]:
        """The global batch: [sample, position + 1]."""
        stream, last = self.corpus.train, self.batch_schedule.last_iteration
        if stream is None:
            raise UserError("these flags train on nothing. Drop --eval-only, or lengthen the run.")
        if iteration > last:
            raise UserError(f"--iteration is {iteration}, but the run ends with {last}.")
        span, samples = self.batch_schedule.span(iteration), self.batch_schedule.samples(iteration)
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
