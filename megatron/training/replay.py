"""A run's data, opened without its model or its ranks."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from megatron.config.command_line import Request
from megatron.config.errors import UserError
from megatron.data.corpus import Corpus
from megatron.data.sampler import rank_items
from megatron.data.tokenizer import Tokenizer
from megatron.hf.inheritance import choose_tokenizer
from megatron.training.itinerary import Itinerary
from megatron.training.job import open_data
from megatron.training.origin import find_origin


@dataclass(frozen=True)
class Replay:
    request: Request
    tokenizer: Tokenizer
    itinerary: Itinerary
    corpus: Corpus

    @classmethod
    def open(cls, request: Request) -> Self:
        """Builds the same indexes as the run itself."""
        config = request.config
        tokenizer = choose_tokenizer(config)
        without_moments = replace(config.checkpoint, no_load_optim=True)
        origin = find_origin(replace(config, checkpoint=without_moments), tokenizer)
        itinerary = origin.itinerary.continued(config.batch, request.topology.data)
        return cls(request, tokenizer, itinerary, open_data(config, tokenizer, origin, itinerary))

    def batch(self, iteration: int) -> NDArray[np.int64]:
        """The global batch: [sample, position + 1]."""
        stream, last = self.corpus.train, self.itinerary.last_iteration
        if stream is None:
            raise UserError("these flags train on nothing. Drop --eval-only, or lengthen the run.")
        if iteration > last:
            raise UserError(f"--iteration is {iteration}, but the run ends with {last}.")
        stretch, samples = self.itinerary.stretch(iteration), self.itinerary.samples(iteration)
        of_ranks = [
            rank_items(
                stream,
                self.request.config.data.dataloader_type,
                consumed=samples.start,
                global_batch_size=len(samples),
                micro_batch_size=stretch.micro_batch_size,
                data_parallel_size=stretch.data_parallel_size,
                data_parallel_rank=rank,
            )
            for rank in range(stretch.data_parallel_size)
        ]
        return stream.read(np.stack(of_ranks, axis=1).reshape(-1))
