import shlex
from contextlib import suppress
from itertools import chain
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from megatron.config.blends import (
    SPLITS,
    Ingredient,
    Interval,
    SplitShare,
    parse_groups,
    parse_prefixes,
    parse_split,
    read_groups,
    split_words,
)
from megatron.config.errors import UserError
from tests.data import oracle

ALL = Interval()
names = st.text("abcXYZ_-/.", min_size=1, max_size=8)
weights = st.floats(1e-9, 1e9)


@pytest.mark.parametrize(
    ("text", "shares"),
    [
        ("969, 30, 1", (0.969, 0.03, 0.001)),
        ("90/5/5", (0.9, 0.05, 0.05)),
        ("98,2", (0.98, 0.02, 0)),
        ("100", (1, 0, 0)),
        ("0.5,2.5e-1,.25,0,", (0.5, 0.25, 0.25)),
    ],
)
def test_split(text, shares):
    assert parse_split(text) == shares


@pytest.mark.parametrize("text", ["", "0,0,0", "9,-1", "9;1", "nan", "inf,1", "1,1,1,1", "1,,1"])
def test_bad_split(text):
    with pytest.raises(UserError, match="such as 969,30,1"):
        parse_split(text)


@given(st.tuples(*[st.integers(0, 1000)] * 3).filter(any), st.integers(0, 200))
@example((0, 1, 1), 7)
def test_splits_hold_every_document_once_within_megatrons_bounds(shares, count):
    parsed = parse_split(",".join(map(str, shares)))
    parts = [SplitShare(parsed, split).documents(count) for split in SPLITS]
    assert list(chain(*parts)) == list(range(count))
    bounds = oracle.split_bounds(shares, count)
    assert [part.stop for part in parts] == [max(bound, 0) for bound in bounds[1:]]


def test_interval_rounds_half_to_even():
    assert Interval(0.25, 0.75).documents(10) == range(2, 8)


@given(st.lists(st.tuples(weights, names), min_size=1, max_size=5))
def test_weighted_prefixes_round_trip(pairs):
    words = [str(word) for pair in pairs for word in pair]
    assert parse_prefixes("--x", words, ALL) == [Ingredient(Path(p), ALL, w) for w, p in pairs]


def test_shell_glob_names_each_dataset_once():
    words = ["a.bin", "a.idx", "a.meta.json", "b.bin", "b.idx", "c.idx"]
    prefixes = [str(each.prefix) for each in parse_prefixes("--x", words, ALL)]
    assert prefixes == ["a.bin", "b.bin", "c.idx"]


def test_prefix_may_be_a_number():
    assert parse_prefixes("--x", ["2024"], ALL) == [Ingredient(Path("2024"), ALL)]
    assert parse_prefixes("--x", ["3", "2024"], ALL) == [Ingredient(Path("2024"), ALL, 3)]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("1 a b", "Give every prefix a weight"),
        ("a 1 b 2", "'a' where a weight belongs"),
        ("-1 a 2 b", "'-1' where a weight belongs"),
        ("nan a 2 b", "'nan' where a weight belongs"),
        ("0 a 0 b", "above zero"),
        ("1e308 a 1e308 b", "finite"),
    ],
)
def test_bad_prefixes(words, message):
    with pytest.raises(UserError, match=message):
        parse_prefixes("--x", words.split(), ALL)


intervals = st.lists(st.floats(0, 1), min_size=2, max_size=2, unique=True).map(sorted)
entries = st.lists(st.tuples(weights, intervals, names), min_size=1, max_size=3)


@given(st.dictionaries(names, entries, max_size=3))
def test_groups_round_trip(groups):
    texts = [
        f"{name}: " + ", ".join(f"{w} {start}:{end} {path}" for w, (start, end), path in parts)
        for name, parts in groups.items()
    ]
    assert parse_groups("--x", texts) == {
        name: [Ingredient(Path(path), Interval(*span), w) for w, span, path in parts]
        for name, parts in groups.items()
    }


@given(st.lists(st.sampled_from([*'01:, a"-', "0:1", "A: ", "1 0:1 a", "nan"])).map("".join))
def test_any_text_gives_a_usable_group_or_a_message(text):
    with suppress(UserError):
        (ingredients,) = parse_groups("--x", [text]).values()
        assert sum(each.weight for each in ingredients) > 0
        assert all(0 <= each.portion.start < each.portion.end <= 1 for each in ingredients)


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        (["A:", "1", "0:1", "a"], "Write each group in quotes"),
        (["1 0:1 a"], "Write each group in quotes"),
        (["A: 1 0.5:0.5 a"], "START < END"),
        (["A: 1 0:2 a"], "START < END"),
        (["A: 1 0:1 a", "A: 1 0:1 b"], "two groups named A"),
    ],
)
def test_bad_groups(groups, message):
    with pytest.raises(UserError, match=message):
        parse_groups("--x", groups)


@pytest.mark.parametrize("form", ['"{}" "{}"\n', '"{}" "{}"', '\ufeff"{}"\r\n\r\n  "{}"\r\n'])
def test_file_of_groups_as_people_save_it(tmp_path, form):
    groups = ["A: 1 0:0.5 a, 2 0:1 b", "B: 1 0.5:1 a"]
    path = tmp_path / "groups.txt"
    path.write_bytes(form.format(*groups).encode())
    assert read_groups("--x", path) == parse_groups("--x", groups)


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"\n", "is empty"), (b'"A: 1 0:1 a', "No closing quotation"), (b"\xff\xfe", "UTF-8")],
)
def test_bad_file_of_groups(tmp_path, content, message):
    (tmp_path / "groups.txt").write_bytes(content)
    with pytest.raises(UserError, match=f"groups.txt.*{message}"):
        read_groups("--x", tmp_path / "groups.txt")


@given(st.text("ab# \n\t\"'\\", max_size=12))
def test_words_are_split_as_shlex_splits_them(text):
    try:
        expected = shlex.split(text)
    except ValueError:
        with pytest.raises(ValueError, match="No closing quotation"):
            split_words(text)
    else:
        assert split_words(text) == expected
