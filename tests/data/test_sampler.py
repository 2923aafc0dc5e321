import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron.data.sampler import rank_items

small = st.integers(1, 5)


def global_batch(length, kind, consumed, ranks, size, steps):
    """[rank, micro-batch, sample]"""
    shape = {
        "global_batch_size": ranks * size * steps,
        "micro_batch_size": size,
        "data_parallel_size": ranks,
    }
    return np.array(
        [
            rank_items(range(length), kind, consumed=consumed, data_parallel_rank=rank, **shape)
            for rank in range(ranks)
        ]
    )


@given(st.integers(0, 2**40), small, small, small)
def test_global_batch_is_the_next_items_under_any_layout(consumed, ranks, size, steps):
    batch = global_batch(2**41, "single", consumed, ranks, size, steps)
    in_order = batch.transpose(1, 0, 2).ravel().tolist()
    assert in_order == list(range(consumed, consumed + ranks * size * steps))


@given(st.integers(0, 40), st.integers(0, 30), small, small, small)
def test_cyclic_is_megatrons_across_passes(spare, rounds_done, ranks, size, steps):
    length = ranks * size * steps + spare
    share = length // (size * ranks) * size
    batch = global_batch(length, "cyclic", rounds_done * ranks * size, ranks, size, steps)
    for step in range(steps):
        number, done = divmod((rounds_done + step) * ranks * size, share * ranks)
        order = torch.randperm(share, generator=torch.Generator().manual_seed(number))
        wanted = order[done // ranks :][:size]
        assert batch[:, step].tolist() == [(r * share + wanted).tolist() for r in range(ranks)]
