"""The names and views by which Megatron-Core's experts are read."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron.parallel.boxes import Box
from megatron.pretrained.foreign.lazy import Lazy, flattened, run_of, stacked, transposed
from megatron.pretrained.foreign.names import our_name


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("mlp.experts.local_experts.1.linear_fc1.weight", "mlp.experts.9.up.weight"),
        ("mlp.experts.linear_fc2.bias12", "mlp.experts.20.down.bias"),
        ("mlp.experts.weight1", "mlp.experts.up.weight"),
        ("mlp.router.expert_bias", "mlp.router.expert_bias"),
        ("mlp.shared_experts.gate_weight", "mlp.shared_gate"),
        ("self_attention.linear_kv_up_proj.layer_norm_weight", "attention.kv_latent_norm.weight"),
    ],
)
def test_a_files_blocks_and_experts_count_from_its_first(theirs, ours):
    assert our_name(f"decoder.layers.1.{theirs}", 4, 8) == f"blocks.5.{ours}"


@given(st.data(), st.tuples(*[st.integers(1, 5)] * 3))
def test_any_box_of_experts_that_lie_transposed_in_one_matrix(data, shape):
    count, outputs, inputs = shape
    matrix = torch.arange(count * outputs * inputs).view(inputs, -1)
    flat = flattened(Lazy(matrix.shape, lambda box: matrix[box.within(Box.whole(matrix.shape))]))
    experts = stacked(
        count, shape[1:], lambda n: transposed(run_of(flat, n * outputs * inputs, shape[:0:-1]))
    )
    offset = tuple(data.draw(st.integers(0, size - 1)) for size in shape)
    sizes = (data.draw(st.integers(1, size - at)) for size, at in zip(shape, offset, strict=True))
    box = Box(offset, tuple(sizes))
    expected = matrix.view(count, inputs, outputs).mT[box.within(Box.whole(shape))]
    assert torch.equal(experts.read(box), expected)
