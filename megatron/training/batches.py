"""From positions in a stream to this rank's micro-batches, read one global batch ahead."""

import dataclasses
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from megatron.config.training import TrainConfig
from megatron.data.corpus import SampleStream
from megatron.data.sampler import rank_items
from megatron.kernels import documents_of
from megatron.model.batch import MicroBatch
from megatron.parallel.world import World


class BatchReader:
    """Reads this rank's share of each global batch on a thread, and moves it to the device."""

    def __init__(self, config: TrainConfig, eod: int, world: World) -> None:
        self._data, self._micro_batch_size = config.data, config.batch.micro_batch_size
        self._config = config
        self._eod, self._replicas, self._device = eod, world.dp_group, world.device

    def read(self, stream: SampleStream, batches: Iterable[range]) -> Iterator[list[MicroBatch]]:
        with ThreadPoolExecutor(1, "prefetch") as thread:
            ready: tuple[Future[Tensor], range] | None = None
            for samples in batches:
                following = thread.submit(self._load, stream, samples), samples
                if ready:
                    yield self._micro_batches(ready[0].result(), ready[1])
                ready = following
            if ready:
                yield self._micro_batches(ready[0].result(), ready[1])

    def _load(self, stream: SampleStream, samples: range) -> Tensor:
        """[micro-batch, sample, position + 1], on the host."""
        items = rank_items(
            stream,
            self._data.dataloader_type,
            consumed=samples.start,
            global_batch_size=len(samples),
            micro_batch_size=self._micro_batch_size,
            data_parallel_size=self._replicas.size,
            data_parallel_rank=self._replicas.rank,
        )
        text = torch.from_numpy(stream.read(items.reshape(-1))).view(*items.shape, -1)
        if self._device.type != "cuda":
            return text
        with torch.cuda.device(self._device):  # a new thread would start on GPU 0
            return text.pin_memory()

    def _micro_batches(self, text: Tensor, samples: range) -> list[MicroBatch]:
        data, on_host, text = self._data, text, text.to(self._device, non_blocking=True)
        tokens, labels = text[..., :-1].contiguous(), text[..., 1:].contiguous()
        ends = tokens == self._eod
        loss_mask = (~ends if data.eod_mask_loss else torch.ones_like(ends)).float()
        _, rows, length = tokens.shape
        positions = torch.arange(length, device=self._device).repeat(rows, 1).expand_as(tokens)
        starts: Iterable[Tensor | None] = [None] * len(tokens)
        if data.reset_position_ids or data.reset_attention_mask:
            # An end token belongs to the document that it ends.
            start = (positions * ends.roll(1, dims=-1)).cummax(dim=-1).values
            positions = positions - start if data.reset_position_ids else positions
            starts = start.int().unbind() if data.reset_attention_mask else starts
        firsts = self._first_samples(samples)
        batches = list(map(MicroBatch, tokens, labels, loss_mask, positions, starts, firsts))
        if not data.reset_attention_mask:
            return batches
        is_first = (on_host[..., :-1] == self._eod).roll(1, dims=-1)
        return [
            dataclasses.replace(batch, documents=documents_of(own, self._device))
            for batch, own in zip(batches, is_first, strict=True)
        ]

    def _first_samples(self, samples: range) -> range:
        """The first sample of each of this rank's micro-batches."""
        size = self._micro_batch_size
        return samples[self._replicas.rank * size :: self._replicas.size * size]
