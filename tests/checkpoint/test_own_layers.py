"""What a checkpoint knows of own layers that have no weights."""

import dataclasses

import pytest
import torch
from torch import nn

import megatron
from megatron.cli import main
from tests.harness import layout, perturbed, train, train_once
from tests.posttrain import rig

RUN = "--train-iters 4 --num-layers 2 --micro-batch-size 8"


class Fader(nn.Module):
    """It counts its calls from a number that float32 cannot hold."""

    def __init__(self, context):
        super().__init__()
        self.register_buffer("calls", torch.tensor(2**40 + 1))
        self.register_buffer("gains", torch.ones(1, 1, 32))
        self.register_buffer("scratch", torch.zeros(3), persistent=False)

    def forward(self, x, batch):
        self.calls += 1
        self.gains = self.gains * torch.linspace(0.5, 1, 32)
        return x * self.gains + torch.arange(32) * (self.calls - 2**40) / 100


def with_a_fader(gpt):
    fader = megatron.LayerSpec("fader", Fader)
    return dataclasses.replace(gpt, layers=(*gpt.layers[:-1], fader, gpt.layers[-1]))


def with_blocks_swapped(gpt):
    embedding, first, second, head = gpt.layers
    return dataclasses.replace(gpt, layers=(embedding, second, first, head))


def with_a_hook(gpt):
    def build(context):
        layer = gpt.layers[1].build(context)
        layer.register_forward_hook(lambda module, inputs, output: 2 * output)
        return layer

    hooked = dataclasses.replace(gpt.layers[1], build=build)
    return dataclasses.replace(gpt, layers=(gpt.layers[0], hooked, *gpt.layers[2:]))


def test_buffers_resume_on_any_layout(tmp_path, capsys):
    flags = f"{RUN} --save {tmp_path} --load {tmp_path} --save-interval 1"
    jobs = [
        train(flags, more, customize=with_a_fader)
        for more in (
            "--exit-interval 2",
            f"--exit-interval 3 {layout(tp=2, pp=2)}",
            f"{layout(dp=2)} --micro-batch-size 4 --zero-stage 3",
        )
    ]
    whole = train_once(RUN, customize=with_a_fader)
    assert [loss for job in jobs for loss in job.losses] == pytest.approx(whole.losses, rel=1e-5)
    main(["inspect", str(tmp_path)])
    assert "own layers   fader" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("customize", "name"),
    [(with_a_fader, "fader"), (with_blocks_swapped, "blocks.0"), (with_a_hook, "blocks.0")],
)
def test_nothing_runs_or_exports_the_model_without_them(customize, name, tmp_path):
    folder, message = tmp_path / "run", f"no plain language model.* its layer {name}"
    train(RUN, f"--save {folder} --exit-interval 1", customize=customize)
    (text := tmp_path / "text.txt").write_text("1 2 3 4")
    for words in (
        f"convert --to-hf {tmp_path}/theirs",
        "generate --prompt 1",
        f"evaluate --text-file {text}",
    ):
        with pytest.raises(SystemExit, match=message):
            main([*words.split(), "--load", str(folder)])
    assert not (tmp_path / "theirs").exists()
    for flags in "", "--eval-only --eval-iters 1":
        with pytest.raises(megatron.UserError, match=message):
            train(RUN, f"--load {folder}", flags)
    with pytest.raises(megatron.UserError, match=message):
        rig.run("sft", f"--pretrained-checkpoint {folder}")


def test_other_initial_values_leave_a_model_plain(tmp_path):
    train(RUN, f"--save {tmp_path}/run --exit-interval 1", customize=perturbed)
    assert (rig.export(tmp_path / "run", tmp_path / "theirs") / "config.json").exists()
