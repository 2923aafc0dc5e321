"""Which losses have the z-loss in them. test_against_pytorch.py has its gradient."""

import json

import pytest
import torch

from megatron.cli import main
from megatron.config.flags.parser import parse_flags
from megatron.config.model import ModelConfig
from megatron.data.indexed import write_dataset
from tests.harness import NO_DROPOUT, perturbed, train
from tests.plain_gpt import PlainGpt
from tests.posttrain import rig

IDS = [*range(3, 19)]
Z_LOSS = "--z-loss-strength 0.1"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run whose samples are all `IDS`, and its folder."""
    folder = tmp_path_factory.mktemp("z-loss")
    write_dataset(folder / "text", [[*IDS * 20, IDS[0]]])
    data = f"--train-data-path {folder}/text --valid-data-path {folder}/text --eval-iters 1"
    flags = f"{NO_DROPOUT} {Z_LOSS} {data} --num-layers 1 --train-iters 1 --save {folder}/run"
    return train(flags, customize=perturbed), folder


def plain_loss(state, z_loss):
    loss = PlainGpt(state["weight"], z_loss=z_loss).loss(torch.tensor([[*IDS, IDS[0]]]))
    return pytest.approx(loss.item(), rel=1e-5)


@pytest.mark.parametrize(
    ("flags", "strength"),
    [("", 0), ("--use-z-loss", 1e-4), (Z_LOSS, 0.1), ("--use-z-loss --z-loss-strength 0", 0)],
)
def test_the_strength(flags, strength):
    sizes = "--num-layers 1 --hidden-size 8 --num-attention-heads 1 --max-position-embeddings 8"
    assert parse_flags("test", ModelConfig, f"{sizes} {flags}".split()).z_loss == strength


def test_the_losses_of_training_and_validation_include_it(trained):
    run, _ = trained
    assert run.losses[0] == plain_loss(run.initial, 0.1)
    assert run.evaluations[0].loss == plain_loss(run.final, 0.1)


def test_evaluate_leaves_it_out(trained, capfd):
    run, folder = trained
    flags = f"--load {folder}/run --data-path {folder}/text --limit 17 --json --device cpu"
    main(["evaluate", *f"{flags} {Z_LOSS}".split()])
    out, err = capfd.readouterr()
    assert json.loads(out)["loss"] == plain_loss(run.final, 0)
    assert err.count("--z-loss-strength") == 1


@pytest.mark.parametrize("step", ["sft", "reward"])
def test_post_training_neither_inherits_nor_obeys_it(trained, step):
    request = rig.request_for(step, f"--pretrained-checkpoint {trained[1]}/run --use-z-loss")
    assert request.config.model.z_loss == 0
    assert " ".join(request.notices).count("--use-z-loss") == 1
