"""Adds the sends and receives to a schedule, in an order that cannot hang under NCCL.

NCCL has no tags, runs messages in the order of issue, and may block a send until its receive is
posted. So all ranks issue their messages in one global order: that of the simulated times at which
they are ready. The earliest unfinished message is then always next in line on both its ranks.
"""

import functools

from megatron.pipeline.actions import Instruction, Receive, Send
from megatron.pipeline.schedules import Schedule
from megatron.pipeline.timeline import Timeline


@functools.lru_cache(maxsize=4)
def lower(schedule: Schedule, micro_batches: int, training: bool = True) -> list[list[Instruction]]:
    """Each rank's program. A receive is posted ahead of the work that its message overlaps."""
    timed: list[list[tuple[tuple[int, int], Instruction]]] = [[] for _ in range(schedule.ranks)]
    for rank, slots in enumerate(Timeline.of(schedule, micro_batches, training).slots):
        for action, _, end in slots:
            timed[rank].append(((end, -1), action))
            consumer = action.feeds(schedule.stages)
            if consumer and (peer := schedule.rank_of(consumer.stage)) != rank:
                timed[rank].append(((end, rank), Send(consumer, peer)))
                timed[peer].append(((end, rank), Receive(consumer, rank)))
    return [[each for _, each in sorted(entries, key=lambda e: e[0])] for entries in timed]
