import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron.parallel.boxes import Box


@given(shape=st.lists(st.integers(1, 5), max_size=3).map(tuple), data=st.data())
def test_a_flat_range_is_cut_into_boxes_of_the_same_elements_in_order(shape, data):
    box, outer = Box((2,) * len(shape), shape), Box.whole(tuple(size + 3 for size in shape))
    start, stop = sorted(data.draw(st.tuples(*[st.integers(0, box.volume)] * 2)))
    numbers = torch.arange(outer.volume).view(outer.shape)
    parts = [numbers[part.within(outer)].flatten().tolist() for part in box.cut(start, stop)]
    expected = numbers[box.within(outer)].flatten()[start:stop].tolist()
    assert [number for part in parts for number in part] == expected
    assert len(parts) <= max(1, 2 * len(shape) - 1)
