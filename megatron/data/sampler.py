"""Which items of a stream a data-parallel rank reads."""

from collections.abc import Sized
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from megatron.config.data import DataloaderType


def rank_items(
    stream: Sized,
    dataloader_type: DataloaderType,
    *,
    consumed: int,
    global_batch_size: int,
    micro_batch_size: int,
    data_parallel_size: int,
    data_parallel_rank: int,
) -> NDArray[np.int64]:
    """This rank's part of the global batch after `consumed`: [micro_batches, micro_batch_size]."""
    if dataloader_type == "single":
        batch = np.arange(consumed, consumed + global_batch_size)
        return batch.reshape(-1, data_parallel_size, micro_batch_size)[:, data_parallel_rank]

    # Each rank owns one slice of the stream, and shuffles it anew for every pass.
    rounds = max(len(stream) // (micro_batch_size * data_parallel_size), 1)
    slice_length = rounds * micro_batch_size
    reads = consumed // data_parallel_size + np.arange(global_batch_size // data_parallel_size)
    passes, items = np.divmod(reads, slice_length)
    for number in np.unique(passes).tolist():
        items[passes == number] = _permutation(slice_length, number)[items[passes == number]]
    return (data_parallel_rank * slice_length + items).reshape(-1, micro_batch_size)


@lru_cache(maxsize=8)
def _permutation(length: int, seed: int) -> NDArray[np.int64]:
    import torch  # Megatron's cyclic order is defined by torch's generator.

    generator = torch.Generator().manual_seed(seed)
    return torch.randperm(length, generator=generator, device="cpu").numpy()
