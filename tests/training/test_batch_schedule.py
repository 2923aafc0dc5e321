import dataclasses

from hypothesis import given
from hypothesis import strategies as st

from megatron.config.batch import BatchConfig
from megatron.training.batch_schedule import BatchSchedule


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


def test_a_range_added_on_resume_drops_only_what_is_still_ahead():
    batch = BatchConfig(seq_length=2, micro_batch_size=1, global_batch_size=10, train_iters=8)
    later = dataclasses.replace(batch, skip_train_iteration_range=("1-2", "4-6"))
    resumed = BatchSchedule().continued(batch, 1).until(4).continued(later, 1)
    assert [each.start for each in batches_of(resumed)] == [0, 10, 20, 30, 60, 70, 80, 90]


def test_tokens_set_the_length_alone_and_cap_it_otherwise():
    def length(**flags):
        batch = BatchConfig(seq_length=4, micro_batch_size=1, global_batch_size=2, **flags)
        return BatchSchedule().continued(batch, 1).last_iteration

    assert length(train_tokens=83) == length(train_tokens=83, train_iters=50) == 10
    assert length(train_tokens=83, train_samples=6) == 3
    assert length(train_iters=10**15) == 10**15
