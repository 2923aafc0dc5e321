"""A process opens each trained model once, however many parts of the job ask for it."""

import pickle
from collections import Counter

import pytest

from megatron.checkpoint.load import Checkpoint
from megatron.cli import main
from megatron.config.flags.posttrain_commands import posttrain_parser
from megatron.config.posttrain import PpoConfig
from megatron.posttrain.entry import STEPS
from megatron.posttrain.settings import read_step
from megatron.pretrained.hf.source import HuggingFaceModel
from megatron.training.job import prepare
from tests.harness import ROOT
from tests.posttrain import rig


def count_opens(monkeypatch):
    opens = Counter()
    for kind in Checkpoint, HuggingFaceModel:

        def counted(self, where, plain=kind.__init__):
            opens[where] += 1
            plain(self, where)

        monkeypatch.setattr(kind, "__init__", counted)
    return opens


@pytest.mark.parametrize(
    "command",
    [
        "pretrain --pretrained-checkpoint . --data-path data --train-iters 1 --lr 0.01 "
        "--micro-batch-size 1 --split 1,0,0",
        "generate --load . --prompt 1 --max-new-tokens 1",
        "evaluate --load . --data-path data",
    ],
)
def test_the_other_commands_open_their_model_once(command, monkeypatch):
    monkeypatch.chdir(ROOT / "tests/checkpoint/format_1")
    opens = count_opens(monkeypatch)
    main(command.split())
    assert list(opens.values()) == [1]


@pytest.mark.parametrize("length", ["--train-iters 3", "--epochs 1"])
@pytest.mark.parametrize("is_ours", [False, True])
def test_ppo_opens_each_of_its_models_once(is_ours, length, monkeypatch):
    stored = ROOT / "tests/checkpoint/format_1_posttrain"
    ours = f"--pretrained-checkpoint {stored}/base --reward-checkpoint {stored}/scorer"
    words = rig.command("ppo", f"{ours} --data-path {stored}/pairs.jsonl" * is_ours)
    at = words.index("--train-iters")
    words[at : at + 2] = length.split()
    opens = count_opens(monkeypatch)
    request = read_step(PpoConfig, posttrain_parser(PpoConfig).given(words), {})
    prepare(request, recipe=STEPS["ppo"])
    assert list(opens.values()) == [1, 1]
    assert not pickle.loads(pickle.dumps(request)).opened
