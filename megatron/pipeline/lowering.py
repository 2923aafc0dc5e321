"""Adds the sends and receives to a schedule, in an order that cannot hang under NCCL.

NCCL has no tags, runs messages in the order of issue, and may block a send until its receive is
posted. So all ranks issue their messages in one global order: that of the simulated times at which
they are ready. The earliest unfinished message is then always next in line on both its ranks.
"""

import functools

from megatron.pipeline.actions import Instruction, Receive, Send
from megatron.pipeline.schedules import Pattern, Schedule, Work, numbered
from megatron.pipeline.timeline import play, prerequisite


def lower(schedule: Schedule, micro_batches: int) -> list[list[Instruction]]:
    """Every rank's program for a training step."""
    orders = schedule.orders(micro_batches)
    ends = play(schedule, orders)
    return [_program(schedule, rank, order, ends) for rank, order in enumerate(orders)]


@functools.lru_cache(maxsize=4)
def lower_rank(
    schedule: Schedule, rank: int, micro_batches: int, training: bool = True
) -> list[Instruction]:
    """One rank's program. Of the others' work it needs only the times."""
    orders = schedule.orders(micro_batches, training)
    return _program(schedule, rank, orders[rank], play(schedule, orders))


def _program(
    schedule: Schedule, rank: int, order: Pattern, ends: dict[Work, list[int]]
) -> list[Instruction]:
    """A receive is posted when its message is ready, ahead of the work that it overlaps."""
    timed: list[tuple[tuple[int, int], Instruction]] = []
    for action in numbered(order):
        work = action.kind, action.stage
        end = ends[work][action.micro_batch]
        timed.append(((end, -1), action))
        consumer = action.feeds(schedule.stages)
        if consumer and (peer := schedule.rank_of(consumer.stage)) != rank:
            timed.append(((end, rank), Send(consumer, peer)))
        producer = prerequisite(work, schedule.stages)
        if producer and (peer := schedule.rank_of(producer[1])) != rank:
            timed.append(((ends[producer][action.micro_batch], peer), Receive(action, peer)))
    return [each for _, each in sorted(timed, key=lambda entry: entry[0])]
