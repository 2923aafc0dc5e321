import itertools

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from megatron import UserError
from megatron.config.batch import BatchConfig
from megatron.config.engine import EngineConfig
from megatron.config.model import ModelConfig
from megatron.config.optimizer import PrecisionConfig
from megatron.config.parallel import ComputeConfig, ParallelConfig
from megatron.model.gpt import gpt
from megatron.pipeline.layout import PipelineLayout
from megatron.pipeline.partition import balance


def layout_of(layers, stages, method="type:transformer", hidden=384, vocab_size=8192):
    model = ModelConfig(
        num_layers=layers, hidden_size=hidden, num_attention_heads=4, max_position_embeddings=2048
    )
    parallel = ParallelConfig(pipeline_model_parallel_size=stages, pp_partition_method=method)
    batch = BatchConfig(seq_length=512, micro_batch_size=1)
    rest = {"compute": ComputeConfig(), "precision": PrecisionConfig(), "seed": 1}
    config = EngineConfig(model=model, parallel=parallel, batch=batch, **rest)
    return PipelineLayout.of(gpt(model, vocab_size), config)


def blocks(layout):
    names = [layer.name for layer in layout.model.layers]
    return [sum(names[n].startswith("blocks") for n in stage) for stage in layout.stages]


@pytest.mark.parametrize(
    ("layers", "stages", "method", "expected"),
    [
        (5, 2, "type:transformer", [3, 2]),
        (6, 4, "type:transformer", [2, 2, 1, 1]),
        (70, 12, "TYPE:Transformer|EMBEDDING", [5, *[6] * 10, 5]),
        (6, 4, "uniform", [1, 2, 2, 1]),
        (6, 2, "flops", [4, 2]),
        (6, 4, "flops", [2, 2, 2, 0]),
        (6, 2, "parameters", [3, 3]),
    ],
)
def test_blocks_a_stage(layers, stages, method, expected):
    assert blocks(layout_of(layers, stages, method)) == expected


@given(costs=st.lists(st.integers(0, 9), min_size=1, max_size=9), stages=st.integers(1, 5))
def test_no_cut_has_a_lighter_heaviest_stage_and_none_is_idle(costs, stages):
    assume(sum(map(bool, costs)) >= stages)
    ranges = balance(costs, stages)
    assert [number for each in ranges for number in each] == list(range(len(costs)))
    loads = [sum(costs[number] for number in each) for each in ranges]
    assert len(loads) == stages and min(loads) > 0
    assert max(loads) == min(
        max(sum(costs[a:b]) for a, b in itertools.pairwise([0, *cuts, len(costs)]))
        for cuts in itertools.combinations(range(1, len(costs)), stages - 1)
    )


def test_more_stages_than_blocks_are_refused():
    with pytest.raises(UserError, match=r"4 stages .* finds 3 layers.*uniform"):
        layout_of(3, 4)


def test_the_reference_model_is_sized_without_being_built():
    layout = layout_of(32, 2, hidden=4096, vocab_size=50304)
    assert (layout.parameters, blocks(layout)) == (6_658_596_864, [16, 16])
    assert layout.tied_weights() == {"embedding.words": (0, 1)}
