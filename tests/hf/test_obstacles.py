import pytest

from megatron.config.flags.parser import parse_flags
from megatron.config.model import ModelConfig
from megatron.pretrained.hf.families import FAMILIES
from tests.harness import LLAMA

SIZES = "--num-layers 1 --hidden-size 32 --num-attention-heads 4 --max-position-embeddings 8"
ROPE = "--position-embedding-type rope"


@pytest.mark.parametrize(
    ("family", "flags", "obstacle"),
    [
        ("gpt2", "--rotary-base 500000 --use-rope-scaling", None),
        ("llama", f"{LLAMA} --position-offset 2", None),
        ("bloom", "--position-embedding-type alibi --embed-layernorm --rotary-percent 0.5", None),
        ("llama", "", "--position-embedding-type absolute"),
        ("llama", f"{ROPE} --normalization RMSNorm", "a model without --glu-activation"),
        ("opt", ROPE, "--position-embedding-type rotary"),
        ("gpt2", "--glu-activation liglu", "--glu-activation liglu"),
        ("gpt2", "--num-attention-heads 3 --kv-channels 10", "--kv-channels 10"),
    ],
)
def test_only_a_flag_that_acts_is_an_obstacle(family, flags, obstacle):
    model = parse_flags("test", ModelConfig, f"{SIZES} {flags}".split())
    assert FAMILIES[family].obstacle(model) == obstacle
