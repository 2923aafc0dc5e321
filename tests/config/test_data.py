import shlex
from pathlib import Path

import pytest

from megatron.config.blends import Ingredient, Interval, SplitShare
from megatron.config.data import DataConfig
from megatron.config.errors import UserError
from megatron.config.flags.parser import parse_flags


def parse(line):
    return parse_flags("test", DataConfig, shlex.split(line))


def test_data_path_feeds_every_split():
    share = SplitShare((0.969, 0.03, 0.001), "valid")
    expected = [Ingredient(Path("a"), share, 3), Ingredient(Path("b"), share, 7)]
    assert parse("--data-path 3 a 7 b").groups("valid") == {"valid": expected}


def test_each_split_may_be_given_in_its_own_form(tmp_path):
    (tmp_path / "test.txt").write_text('"T: 1 0:1 c"\n')
    config = parse(
        '--train-data-path a --valid-weighted-split-paths "V: 2 0:0.5 b" "W: 1 0.5:1 b" '
        f"--test-weighted-split-paths-path {tmp_path}/test.txt"
    )
    assert config.groups("train") == {"train": [Ingredient(Path("a"), Interval())]}
    assert list(config.groups("valid")) == ["V", "W"]
    assert config.groups("test") == {"T": [Ingredient(Path("c"), Interval(), 1)]}


@pytest.mark.parametrize(
    "line",
    [
        "--data-path a --valid-data-path b",
        '--split 9,1 --train-weighted-split-paths "A: 1 0:1 a"',
        "--train-data-path a --train-weighted-split-paths-path file",
    ],
)
def test_forms_that_exclude_each_other(line):
    with pytest.raises(UserError, match="exclude each other"):
        parse(line)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('--train-weighted-split-paths "A: 1 0:1 a" "B: 1 0:1 b"', "one group, but has A, B"),
        ("--data-path 0.3 a b", "Give every prefix a weight"),
        ("--split all", "must be up to three shares"),
        ("--valid-weighted-split-paths-path ./absent", "absent: No such file"),
    ],
)
def test_mistakes(line, message):
    with pytest.raises(UserError, match=message):
        config = parse(line)
        config.groups("train")
        config.groups("valid")


def test_mock_data_leaves_paths_unused():
    assert parse("--data-path a --data-cache-path c").unused_flags() == []
    unused = parse("--mock-data --data-path a --data-cache-path c").unused_flags()
    assert unused == ["--data-path", "--data-cache-path"]
