"""Proves that a step finishes: all its work is there, and none of it can hang under NCCL.

Each rank's program becomes a queue of messages and collectives, with those that its layers declare
and the most that ZeRO can add. They are then matched in the strictest way that NCCL allows: by
their ranks and order alone, with each rank waiting until its last operation has finished.
"""

import itertools
from collections import Counter, deque
from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from megatron.config.topology import AXES, EXPERT_AXES, Axis, Topology
from megatron.pipeline.actions import Action, Instruction, Pass, Receive, Send
from megatron.pipeline.schedules import Schedule, numbered
from megatron.pipeline.timeline import Deadlock, play

if TYPE_CHECKING:  # `megatron schedule` starts without torch.
    from megatron.model.module import Collective


class _Operation(NamedTuple):
    """A message or a collective. NCCL matches it by `ranks` and order alone, never by `content`."""

    ranks: tuple[int, ...]
    content: Hashable


def prove(
    schedule: Schedule,
    programs: Sequence[Sequence[Instruction]],
    count: int,
    of_stages: Sequence[Sequence["Collective"]] = (),
) -> None:
    """Raises AssertionError unless a training step of `count` micro-batches must finish."""
    actions = [[each for each in program if isinstance(each, Action)] for program in programs]
    _require_all_work(schedule, actions, count)
    play(schedule, [[(each.kind, each.stage) for each in own] for own in actions])
    for rank, program in enumerate(programs):
        _require_inputs(schedule, rank, program)
    # Two ranks along an axis stand for any number, and one collective for a run of them.
    used = {each.axis for own in of_stages for each in own}
    tp, cp, ep, etp = (1 + bool(used & some) for some in ({"tp", "etp"}, {"cp"}, {"ep"}, {"etp"}))
    mesh = Topology(pp=schedule.ranks, dp=2 * ep, cp=cp, tp=tp, ep=ep, expert_tp=etp)
    axes = {
        (stage, kind): [
            axis for axis, _ in itertools.groupby(c.axis for c in own if c.during == kind)
        ]
        for stage, own in enumerate(of_stages)
        for kind in "FB"
    }
    _meet([deque(_operations(mesh, schedule, programs, axes, rank)) for rank in range(mesh.size)])


def _require_all_work(schedule: Schedule, actions: list[list[Action]], count: int) -> None:
    kinds: list[Pass] = ["F", "B", "W"] if schedule.splits_backward else ["F", "B"]
    for rank, of_rank in enumerate(actions):
        order = [(each.kind, each.stage) for each in of_rank]
        due = dict.fromkeys(itertools.product(kinds, schedule.stages_of(rank)), count)
        if Counter(order) != due or of_rank != numbered(order):
            raise AssertionError(f"rank {rank} does not run each of its actions once, in order")


def _require_inputs(schedule: Schedule, rank: int, program: Sequence[Instruction]) -> None:
    """Follows the executor's mailbox: nothing is taken before it is put, or left at the end."""
    mailbox: set[Action] = set()
    for each in program:
        if isinstance(each, Receive):
            mailbox.add(each.consumer)
            continue
        taken = each.consumer if isinstance(each, Send) else each
        source_end = {"F": 0, "B": schedule.stages - 1, "W": taken.stage}[taken.kind]
        if taken.stage != source_end and taken not in mailbox:
            raise AssertionError(f"rank {rank} reaches {each} without its input")
        mailbox.discard(taken)
        if isinstance(each, Action) and (consumer := each.feeds(schedule.stages)):
            mailbox.add(consumer)
    if mailbox:
        raise AssertionError(f"rank {rank} never delivers the inputs of {mailbox}")


def _operations(
    topology: Topology,
    schedule: Schedule,
    programs: Sequence[Sequence[Instruction]],
    axes: dict[tuple[int, str], list[Axis]],
    rank: int,
) -> Iterator[_Operation]:
    """One rank's queue. Every action has collectives over DP and EDP, as it may under ZeRO-3."""
    pipe, *within = topology.coordinates(rank)
    along: dict[str, tuple[int, ...]] = {
        axis: tuple(next(g for g in topology.groups(axis) if rank in g))
        for axis in (*AXES, *EXPERT_AXES)
    }

    def across(*pipe_ranks: int) -> tuple[int, ...]:
        return tuple(topology.rank(other, *within) for other in sorted(set(pipe_ranks)))

    for each in programs[pipe]:
        if isinstance(each, Action):
            for axis in ("dp", "edp", *axes.get((each.stage, each.kind), ())):
                yield _Operation(along[axis], each)
        else:
            sender = pipe if isinstance(each, Send) else each.peer
            yield _Operation(across(pipe, each.peer), (sender, each.consumer))
    tied = schedule.rank_of(0), schedule.rank_of(schedule.stages - 1)
    if pipe in tied:
        yield _Operation(across(*tied), "tied gradients")
    yield _Operation(tuple(range(topology.size)), "gradient norm")


def _meet(queues: list[deque[_Operation]]) -> None:
    """The strictest reading of NCCL: a rank goes on only when its last operation has finished."""
    moved = deque(range(len(queues)))
    while moved:
        queue = queues[moved.popleft()]
        if queue and all(queues[rank] and queues[rank][0] == queue[0] for rank in queue[0].ranks):
            ranks = queue[0].ranks
            for rank in ranks:
                queues[rank].popleft()
            moved.extend(ranks)
    if stuck := {rank: queue[0] for rank, queue in enumerate(queues) if queue}:
        raise Deadlock(f"these would hang, or be matched with the wrong message: {stuck}")
