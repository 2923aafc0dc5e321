"""The Python API: plain torch modules as pipe layers."""

import dataclasses
from functools import partial

import pytest
import torch
from torch import nn

import megatron
from tests.harness import assert_same_run, assert_same_tensors, layout, train, train_once

RUN = "--train-iters 4 --eval-iters 1"


class Adapter(nn.Module):
    def __init__(self, context, dropout=0.0):
        super().__init__()
        self.frozen = nn.Linear(32, 8).requires_grad_(False)
        self.up, self.dropout = nn.Linear(8, 32), nn.Dropout(dropout)

    def forward(self, x, batch):
        return x + self.up(self.dropout(self.frozen(x)))


class LastPositionOnly(nn.Module):
    def __init__(self, context):
        super().__init__()
        self.score = nn.Linear(32, 1)

    def forward(self, x, batch):
        return (self.score(x[:, -1]).squeeze(1) - batch.labels[:, -1] / 100).square().sum()


def samples(batch):
    return batch.loss_mask.new_tensor(len(batch.tokens))


def with_own_layers(gpt, dropout=0.0):
    embedding, *blocks, _ = gpt.layers
    tied = {"up.weight": "shared.up"}
    first, second = (
        megatron.LayerSpec(name, partial(Adapter, dropout=dropout), tied=tied, recomputable=True)
        for name in ("first", "second")
    )
    head = megatron.LayerSpec("score", LastPositionOnly, denominator=samples)
    return dataclasses.replace(gpt, layers=(embedding, first, *blocks, second, head))


@pytest.mark.parametrize(
    "flags",
    [
        f"{layout(tp=2, pp=2)} --sequence-parallel --checkpoint-activations",
        f"{layout(pp=2, dp=2)} --zero-stage 3 --pipeline-schedule zb-h1",
        f"{layout(pp=2, dp=2)} --zero-stage 2 --pipeline-schedule zb-v",
    ],
    ids=["tp-pp", "zero3", "zb-v"],
)
def test_own_layers_and_loss_are_one_run_on_any_layout(flags):
    run = train(RUN, flags, customize=with_own_layers)
    assert_same_run(run, train_once(RUN, customize=with_own_layers))
    before, after = run.initial["weight"], run.final["weight"]
    assert torch.equal(before["first.frozen.weight"], after["first.frozen.weight"])
    assert not torch.equal(before["shared.up"], after["shared.up"])
    assert "first.frozen.weight" not in run.first_gradients


def test_torchs_dropout_repeats_in_recomputation_and_after_a_resume(tmp_path):
    run = partial(train, RUN, customize=partial(with_own_layers, dropout=0.5))
    chain = f"--save {tmp_path} --load {tmp_path} --exit-interval 2 --checkpoint-activations"
    whole, _, resumed = run(), run(chain), run(chain)
    assert_same_tensors(resumed.final, whole.final, rtol=0, atol=0)
    assert whole.losses != train_once(RUN, customize=with_own_layers).losses


def test_a_checkpoint_of_other_layers_is_refused(tmp_path):
    train(RUN, f"--save {tmp_path}")
    with pytest.raises(megatron.UserError, match=r"first\.frozen\.bias is .* but absent in"):
        train(RUN, f"--load {tmp_path}", customize=with_own_layers)


def test_a_plain_layer_cannot_tie_itself_to_a_padded_table():
    class Words(nn.Linear):
        def forward(self, x, batch):
            return super().forward(x).sum()

    def with_a_plain_head(gpt):
        tied = {"weight": "embedding.words"}
        head = megatron.LayerSpec("head", lambda context: Words(32, 101), tied=tied)
        return dataclasses.replace(gpt, layers=(*gpt.layers[:-1], head))

    with pytest.raises(megatron.UserError, match="padded or split"):
        train(RUN, "--pad-vocab-size-to 128", customize=with_a_plain_head)


class Narrow(nn.Module):
    def forward(self, x, batch):
        return x[..., :16]


def test_a_layer_of_the_wrong_shape_is_named():
    def with_a_narrow_layer(gpt):
        narrow = megatron.LayerSpec("narrow", lambda context: Narrow())
        return dataclasses.replace(gpt, layers=(gpt.layers[0], narrow, *gpt.layers[1:]))

    with pytest.raises(
        megatron.UserError, match=r"narrow .* \(2, 16, 32\), but gave \(2, 16, 16\)"
    ):
        train(RUN, customize=with_a_narrow_layer)


def test_the_public_names_exist():
    assert all(callable(getattr(megatron, name)) for name in megatron.__all__)
    assert not hasattr(megatron, "get_args")
