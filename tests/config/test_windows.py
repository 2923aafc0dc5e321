import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron import UserError
from megatron.config.model import ModelConfig
from megatron.config.patterns import spelt_pattern, unrotated_layers, windowed_layers

lists = st.recursive(
    st.lists(st.integers(0, 1), min_size=1, max_size=3).map(lambda bits: (str(bits), bits)),
    lambda inner: (
        st.builds(lambda a, b: (f"{a[0]} + {b[0]}", a[1] + b[1]), inner, inner)
        | st.builds(lambda a, n: (f"({a[0]})*{n}", a[1] * n), inner, st.integers(1, 3))
    ),
    max_leaves=5,
)


@given(lists)
def test_a_list_is_read_as_python_would(case):
    text, bits = case
    assert list(windowed_layers(f" {text}\r", len(bits))) == bits


@given(st.lists(st.booleans(), min_size=1, max_size=9).map(tuple))
def test_a_spelt_pattern_reads_back(marks):
    assert windowed_layers(spelt_pattern(marks, False), len(marks)) == marks
    assert unrotated_layers(spelt_pattern(marks, True), len(marks)) == marks


WRONG = "", "0", "-2", "[1,0]", "[2]*4", "[[1]]*4", "[1]*[4]", "[1]+3", "1.5", "print(1)", "[1]*4\0"
HUGE = "[1]*9999*9999*9999", "(" * 5000, "[1]" + "+[]" * 20_000


@pytest.mark.parametrize("text", WRONG + HUGE, ids=range(14))
def test_anything_else_is_refused(text):
    with pytest.raises(UserError, match="0 or 1 for each of the 4 layers"):
        windowed_layers(text, 4)


def model(**flags):
    sizes = {"num_layers": 4, "hidden_size": 8, "num_attention_heads": 2}
    return ModelConfig(**sizes, position_embedding_type="rope", **flags)


@pytest.mark.parametrize(
    ("size", "skip", "windows"),
    [
        ("7,0", None, [8, 8, 8, 8]),
        ("(7, 0)", "2", [8, None, 8, None]),
        ("0,0", "3", [1, 1, None, 1]),
        ("7,0", "[0]+[1]*3", [None, 8, 8, 8]),
        ("-1,0", None, [None] * 4),
        (None, "2", [None] * 4),
    ],
)
def test_each_layers_window(size, skip, windows):
    config = model(window_size=size, window_attn_skip_freq=skip)
    assert list(config.windows) == windows
    assert config.unused_flags() == ["--window-attn-skip-freq"] * (size is None)


@pytest.mark.parametrize("size", ["128", "127,1", "-2,0", "a,0", "", "9" * 30 + ",0"])
def test_a_window_that_is_not_causal_or_no_pair_is_refused(size):
    with pytest.raises(UserError, match="W-1,0"):
        model(window_size=size)
