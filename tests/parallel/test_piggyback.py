"""The vote to stop rides on the step's reduction."""

import os
import time

from megatron.training import stop_vote
from megatron.training.loop import Trainer
from megatron.training.stop_vote import Stop
from tests.harness import layout, on_ranks


def voting(job, world):
    """Rank 1 has the most memory. After two steps, rank 0 alone finds its time to be up."""
    stop_vote.peak_memory_bytes = lambda *_: 2**40 + (world.rank == 1)
    os.environ.update(SLURM_JOB_ID="7", SLURM_JOB_END_TIME=str(int(time.time()) + 10_000))
    trainer, seen = Trainer(job, world), []
    channels = world.control.channel, world.everyone.channel
    before = [channel.posted for channel in channels]
    for record in trainer.iterations():
        seen.append((trainer._stop, record.peak_memory_bytes))
        if record.number == 2:
            trainer._stop_vote.note_step(4000)  # Two of these would fit, and three do not.
    return seen, [channel.posted - n for channel, n in zip(channels, before, strict=True)]


def test_all_ranks_hear_of_a_stop_without_a_message_of_its_own(tmp_path):
    flags = f"--train-iters 3 --global-batch-size 6 --save {tmp_path} {layout(dp=3)}"
    seen = [(stop, 2**40 + 1) for stop in (None, None, Stop.TIME_LIMIT)]
    # A step sums its tokens, and then its loss and norm.
    assert on_ranks(voting, flags) == [(seen, [0, 2 * 3])] * 3
