import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from megatron.pipeline.actions import Action, Receive, Send
from megatron.pipeline.lowering import lower, lower_rank
from megatron.pipeline.proof import prove
from megatron.pipeline.schedules import Schedule, numbered
from megatron.pipeline.timeline import Deadlock, Timeline

NAMES = ["gpipe", "1f1b", "interleaved", "zb-h1", "zb-v"]
ranks, counts = st.integers(1, 16), st.integers(1, 40)


def schedule_of(name, p, v=2):
    return Schedule(name, p, {"interleaved": v, "zb-v": 2}.get(name, 1))


def idle_within(timeline, rank):
    """A rank's idle time between its first action and its last."""
    first, *_, last = timeline.slots[rank]
    return last.end - first.start - timeline.useful


def most_held(timeline):
    return max(map(timeline.held, range(timeline.schedule.ranks)))


@pytest.mark.parametrize("name", NAMES)
@given(p=ranks, m=st.integers(1, 20), v=st.integers(1, 4))
@example(p=32, m=66, v=2)
@example(p=64, m=1, v=4)
def test_every_schedule_is_complete_and_cannot_hang_under_nccl(name, p, m, v):
    schedule = schedule_of(name, p, v)
    prove(schedule, programs := lower(schedule, m), m)
    assert lower_rank(schedule, m % p, m) == programs[m % p]


@pytest.mark.parametrize("name", NAMES)
@given(p=ranks, m=counts)
def test_evaluation_sends_what_is_received_in_the_same_order(name, p, m):
    programs = [lower_rank(schedule_of(name, p), rank, m, training=False) for rank in range(p)]

    def messages(rank, peer):
        return [
            (each.consumer, rank if isinstance(each, Send) else peer)
            for each in programs[rank]
            if not isinstance(each, Action) and each.peer == peer
        ]

    for rank in range(p):
        assert messages(rank, (rank + 1) % p) == messages((rank + 1) % p, rank)
        assert {each.kind for each in programs[rank] if isinstance(each, Action)} == {"F"}


@given(p=ranks, m=counts)
def test_gpipe_and_1f1b_idle_alike_but_hold_differently(p, m):
    for name, held in ("gpipe", m), ("1f1b", min(p, m)):
        timeline = Timeline.of(Schedule(name, p), m)
        assert (timeline.bubble, most_held(timeline)) == (pytest.approx((p - 1) / m), held)


@given(p=ranks, rounds=st.integers(1, 5), v=st.integers(2, 4))
def test_interleaving_divides_the_bubble_by_the_chunks(p, rounds, v):
    timeline = Timeline.of(Schedule("interleaved", p, v), p * rounds)
    assert timeline.bubble == pytest.approx((p - 1) / (v * p * rounds))
    assert most_held(timeline) < 2 * p


@given(p=ranks, extra=st.integers(0, 20))
def test_zb_h1_has_a_third_of_the_bubble(p, extra):
    timeline = Timeline.of(Schedule("zb-h1", p), p + extra)
    assert timeline.bubble == pytest.approx((p - 1) / (3 * (p + extra)))
    assert most_held(timeline) == p


@given(p=ranks, extra=st.integers(0, 20))
def test_zb_v_never_idles_between_a_ranks_first_and_last_action(p, extra):
    schedule = schedule_of("zb-v", p)
    timeline = Timeline.of(schedule, 2 * p + extra)
    assert [idle_within(timeline, rank) for rank in range(p)] == [0] * p
    assert most_held(timeline) == p
    assert schedule.rank_of(0) == schedule.rank_of(schedule.stages - 1)


def test_the_proof_rejects_the_naive_order_that_passes_on_gloo():
    """Receive just before an action and send just after: both neighbours then send at once."""
    schedule, programs = Schedule("1f1b", 2), [[], []]
    for rank, actions in enumerate(map(numbered, schedule.orders(4))):
        for action in actions:
            if (action.kind, rank) in (("F", 1), ("B", 0)):
                programs[rank].append(Receive(action, 1 - rank))
            programs[rank].append(action)
            if consumer := action.feeds(2):
                programs[rank].append(Send(consumer, 1 - rank))
    with pytest.raises(Deadlock):
        prove(schedule, programs, 4)


@given(name=st.sampled_from(NAMES), data=st.data())
def test_the_proof_misses_no_lost_instruction(name, data):
    schedule = schedule_of(name, 3)
    programs = [list(program) for program in lower(schedule, 4)]
    program = data.draw(st.sampled_from(programs))
    del program[data.draw(st.integers(0, len(program) - 1))]
    with pytest.raises(AssertionError):
        prove(schedule, programs, 4)
