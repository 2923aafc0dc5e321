"""A rollback builds the model again, on a card and in groups that have held one already."""

from unittest import mock

import torch

from megatron.training.loop import train
from megatron.training.spikes import Spike, SpikeWatch
from tests.null_gpu.harness import deadlock, layout, on_ranks, races, recording


def with_two_rollbacks(job, world):
    """The memory in use and the number of groups after each iteration 3, and the log."""
    held = []

    def verdict(watch, record):
        if record.number != 3:
            return None
        held.append((torch.cuda.memory_allocated(), torch.distributed.get_pg_count()))
        return Spike(3, 3, "a test asked") if len(held) < 3 else None

    with mock.patch.object(SpikeWatch, "__call__", verdict), recording() as log:
        train(job, world)
    return held, log


def test_a_rollback_leaves_nothing_behind_and_no_rank_waiting(tmp_path):
    flags = f"--bf16 --max-rollbacks 2 --save {tmp_path} --save-interval 1", layout(pp=2)
    of_ranks = on_ranks(with_two_rollbacks, *flags)
    assert deadlock([log for _, log in of_ranks]) is None
    for held, log in of_ranks:
        assert held == [held[0]] * 3 and races(log) == []
