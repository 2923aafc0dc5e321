import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron import UserError
from megatron.config.batch import BatchConfig
from megatron.training.batch_schedule import BatchSchedule
from megatron.training.rollbacks import Rollback


@st.composite
def batch_configs(draw):
    start, step, steps = draw(st.tuples(st.integers(1, 4), st.integers(1, 3), st.integers(0, 4)))
    skips = draw(st.lists(st.tuples(st.integers(1, 20), st.integers(0, 4)), max_size=3))
    return BatchConfig(
        seq_length=2,
        micro_batch_size=1,
        global_batch_size=start + step * steps,
        rampup_batch_size=(start, step, draw(st.integers(0, 150))),
        train_samples=draw(st.integers(0, 200)),
        skip_train_iteration_range=tuple(f"{first}-{first + more}" for first, more in skips),
    )


def one_by_one(batch):
    batches, position, ranges = [], 0, dict(batch.skip_ranges())
    while True:
        number = len(batches) + 1
        for _ in range(number, ranges.get(number, 0) + 1):
            position += batch.size_after(position)
        size = batch.size_after(position)
        if sum(map(len, batches)) + size > batch.train_samples:
            return batches
        batches.append(range(position, position := position + size))


def batches_of(batch_schedule):
    return [batch_schedule.samples(number + 1) for number in range(batch_schedule.last_iteration)]


@given(batch_configs())
def test_stretches_equal_counting_one_iteration_at_a_time(batch):
    assert batches_of(BatchSchedule().continued(batch, 1)) == one_by_one(batch)


@given(batch_configs(), st.lists(st.integers(0, 30), max_size=3))
def test_resumes_change_nothing_so_a_skip_is_applied_once(batch, stops):
    whole = resumed = BatchSchedule().continued(batch, 1)
    for stop in sorted(min(stop, whole.last_iteration) for stop in stops):
        resumed = BatchSchedule.from_json(resumed.until(stop).to_json(), stop).continued(batch, 1)
    assert resumed == whole


@given(batch_configs(), st.integers(1, 20), st.integers(0, 6), st.integers(0, 20))
def test_a_rollback_equals_the_flag_from_any_earlier_checkpoint(batch, first, more, back):
    batch = dataclasses.replace(batch, skip_train_iteration_range=())
    endless = BatchSchedule().continued(dataclasses.replace(batch, train_samples=999), 1)
    skipped = endless.samples(first).start, endless.samples(first + more).stop
    past = BatchSchedule().continued(batch, 1)
    past = past.until(min(max(first - 1 - back, 0), past.last_iteration))
    resumed = dataclasses.replace(past, rollbacks=(Rollback("", 0, *skipped),)).continued(batch, 1)
    by_flag = dataclasses.replace(batch, skip_train_iteration_range=(f"{first}-{first + more}",))
    assert batches_of(resumed) == one_by_one(by_flag)


@given(batch_configs(), st.lists(st.tuples(st.integers(0, 99), st.integers(1, 20)), max_size=4))
def test_no_batch_touches_what_rollbacks_skip_however_often_the_run_resumes(batch, gaps):
    rollbacks = tuple(Rollback("", 0, start, start + size) for start, size in gaps)
    whole = BatchSchedule(rollbacks=rollbacks).continued(batch, 1)
    trained = [sample for each in batches_of(whole) for sample in each]
    assert trained == sorted(set(trained)) and len(trained) == whole.trained(whole.last_iteration)
    assert not any(each.start <= sample < each.stop for each in rollbacks for sample in trained)
    assert all(whole.until(n).continued(batch, 1) == whole for n in range(whole.last_iteration))


def test_a_range_added_on_resume_drops_only_what_is_still_ahead():
    batch = BatchConfig(seq_length=2, micro_batch_size=1, global_batch_size=10, train_iters=8)
    later = dataclasses.replace(batch, skip_train_iteration_range=("1-2", "4-6"))
    resumed = BatchSchedule().continued(batch, 1).until(4).continued(later, 1)
    assert [each.start for each in batches_of(resumed)] == [0, 10, 20, 30, 60, 70, 80, 90]


stages = st.tuples(st.integers(1, 9), st.integers(1, 12))


@given(st.lists(stages, min_size=1, max_size=4), st.integers(0, 900), st.integers(1, 20))
def test_tokens_are_counted_through_changes_of_length(stages, tokens, skipped):
    """Steps start, and the run ends, by the tokens that samples really had."""
    schedule, consumed, trained, done = BatchSchedule(), 0, 0, 0
    for length, iterations in stages:
        flags = {"train_tokens": tokens, "skip_train_iteration_range": (f"{skipped}-{skipped}",)}
        batch = with_steps("0:2", "100:3", "250:5", seq_length=length, **flags).on(1)
        schedule = schedule.continued(batch, 1, "tokens")

        def size_at(consumed, length=length):
            begun = sum(consumed // length >= start // length for start in (100, 250))
            return (2, 3, 5)[begun]

        for _ in range(iterations):
            start = consumed + size_at(consumed) * length * (done + 1 == skipped)
            if trained + (taken := size_at(start) * length) > tokens:
                assert schedule.last_iteration == done
                break
            consumed, trained, done = start + taken, trained + taken, done + 1
            assert schedule.consumed_tokens(done) == consumed
            assert schedule.paced(done) * schedule.spans[0].seq_length == pytest.approx(trained)
        schedule = BatchSchedule.from_json(schedule.until(done).to_json(), done)


def test_tokens_set_the_length_alone_and_cap_it_otherwise():
    def length(**flags):
        batch = BatchConfig(seq_length=4, micro_batch_size=1, global_batch_size=2, **flags)
        return BatchSchedule().continued(batch, 1).last_iteration

    assert length(train_tokens=83) == length(train_tokens=83, train_iters=50) == 10
    assert length(train_tokens=83, train_samples=6) == 3
    assert length(train_iters=10**15) == 10**15


def with_steps(*words, **flags):
    flags = {"seq_length": 4, "micro_batch_size": 1} | flags
    return BatchConfig(step_batch_size_schedule=words, **flags)


@given(
    later=st.dictionaries(st.integers(1, 120), st.integers(1, 9), max_size=5),
    first=st.integers(1, 9),
    odd_tokens=st.integers(0, 3),
    length=st.integers(0, 150),
    skip=st.tuples(st.integers(1, 20), st.integers(0, 4)),
    stop=st.integers(0, 30),
)
def test_steps_equal_counting_one_iteration_at_a_time(later, first, odd_tokens, length, skip, stop):
    sizes, expected, position = later | {0: first}, [], 0

    def take():
        nonlocal position
        size = sizes[max(start for start in sizes if start <= position)]
        return range(position, position := position + size)

    while sum(map(len, expected)) < length:
        for _ in range((skip[1] + 1) * (len(expected) + 1 == skip[0])):
            take()
        expected.append(take())

    words = (f"{4 * start + odd_tokens}:{size}" for start, size in sizes.items())
    skips = (f"{skip[0]}-{sum(skip)}",)
    batch = with_steps(*words, train_samples=length, skip_train_iteration_range=skips).on(1)
    whole = BatchSchedule().continued(batch, 1)
    assert batches_of(whole) == expected
    assert whole.until(min(stop, len(expected))).continued(batch, 1) == whole


@pytest.mark.parametrize(
    "words",
    [("0:8", "2.4K:16", "1T:2K"), (" 0:8  2.4k:16\n1t:2k\r",), ("1e12:2_000,0:8,", "2400:16")],
)
def test_steps_are_read_however_they_are_quoted(words):
    assert with_steps(*words).steps == [(0, 8), (600, 16), (250 * 10**9, 2000)]


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("", {}, "has 0 steps"),
        ("0:1 " * 1001, {}, "has 1001 steps"),
        ("8:2", {}, "Add a step 0:SIZE"),
        ("0:2 3:4", {}, "sizes 2 and 4 at the same sample"),
        *((text, {}, "is not TOKENS:SIZE") for text in ["16", "0:0", "0:1T", "inf:2", "1G:2"]),
        ("0:2 8:4", {"global_batch_size": 2}, "goes up to 4. Drop --global-batch-size"),
        ("0:2", {"rampup_batch_size": (1, 1, 1)}, "exclude each other"),
    ],
    ids=range(11),
)
def test_bad_steps_are_refused(text, flags, message):
    with pytest.raises(UserError, match=message):
        with_steps(text, **flags)


def test_only_the_steps_still_ahead_must_divide_among_the_ranks():
    batch = with_steps("0:2", "16:8", train_iters=4).on(4)
    with pytest.raises(UserError, match="--step-batch-size-schedule is 2, which is no multiple"):
        BatchSchedule().continued(batch, 4)
    resumed = BatchSchedule().continued(batch, 1).until(2).continued(batch, 4)
    assert [*map(len, batches_of(resumed))] == [2, 2, 8, 8]
