"""Blocks in FP8: their flags, their maths in the trainer, and when their weights are cast."""

import math
from collections import Counter
from unittest import mock

import pytest
import torch.nn.functional as F

from megatron import UserError
from megatron.config.flags.command_line import read_request
from megatron.kernels import cpu
from megatron.training.loop import Trainer
from megatron.training.replay import Replay
from tests import plain_fp8
from tests.harness import LLAMA, NO_DROPOUT, command, layout, on_ranks, perturbed, train, train_once
from tests.plain_gpt import PlainGpt, train_plainly

FP8 = "--fp8-format hybrid --num-layers 2 --train-iters 2"
LATENT = """--multi-latent-attention --position-embedding-type rope --q-lora-rank 16
    --kv-lora-rank 16 --qk-head-dim 8 --qk-pos-emb-head-dim 16 --v-head-dim 8"""
EXPERTS = "--num-experts 4 --moe-ffn-hidden-size 24 --moe-shared-expert-intermediate-size 16"
#: TP's messages then travel in two halves.
CHUNKED = "--seq-length 1024 --max-position-embeddings 1024 --mock-data --global-batch-size 2"
AS_LLAMA = {"rms": True, "gated": True, "activation": F.silu, "groups": 2, "rotary_base": 10_000}


def request_of(*flags):
    return read_request(command("--train-iters 1", *flags), {})


def distance(actual, expected):
    """That of the worst matrix, over its norm."""
    matrices = [name for name, tensor in expected.items() if tensor.ndim == 2]
    return max((actual[n] - expected[n]).norm() / expected[n].norm() for n in matrices)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--fp16", "does not work with --fp16"),
        ("--hidden-size 40", "--hidden-size is 40. Make it a multiple of 16,"),
        ("--kv-channels 6", "the query heads' width is 24"),
        ("--ffn-hidden-size 48 " + layout(tp=2), "is 48, or 24 on each of 2 TP ranks.* of 32,"),
        ("--first-last-layers-bf16 --num-layers-at-end-in-bf16 3", "none of the 4 blocks"),
        ("--fp8-recipe custom --fp8-quantizer-factory a.b", "custom casts are missing"),
    ],
)
def test_what_cannot_work_is_refused(flags, message):
    with pytest.raises(UserError, match=message):
        request_of("--fp8-format e4m3", flags)


def test_each_flag_acts_or_is_reported():
    request = request_of("--fp8-hybrid --fp8-recipe delayed --num-layers-at-end-in-bf16 2")
    scales, unused = request.notices
    assert request.config.fp8.fp8_format == "hybrid" and "replace Megatron's recipes" in scales
    assert unused.endswith("here: --fp8-recipe --num-layers-at-end-in-bf16")
    assert request_of("--disable-fp8-wgrad").notices == (
        "These have no effect here: --no-fp8-wgrad",
    )
    assert any("experts stay out" in text for text in request_of(FP8, "--num-experts 4").notices)


@pytest.mark.parametrize(
    ("flags", "architecture", "form", "wgrad", "blocks"),
    [
        ("", {}, plain_fp8.E5M2, True, "01"),
        (f"{LLAMA} --fp8-format e4m3", AS_LLAMA, plain_fp8.E4M3, True, "01"),
        ("--no-fp8-wgrad --first-last-layers-bf16 --num-layers 3", {}, plain_fp8.E5M2, False, "1"),
    ],
    ids=["hybrid", "e4m3", "in part"],
)
def test_one_process_equals_plain_pytorch(flags, architecture, form, wgrad, blocks, monkeypatch):
    def linear(self, x, name, expert=...):
        if name.split(".")[1] not in blocks:
            return plain_linear(self, x, name)
        y = plain_fp8.PlainFp8Linear.apply(x, self.weights[f"{name}.weight"], form, wgrad)
        return y + self.weights.get(f"{name}.bias", 0)

    flags = FP8, NO_DROPOUT, "--init-method-std 0.2 --global-batch-size 2", flags
    run, plain_linear = train(*flags, customize=perturbed), PlainGpt.linear
    replay = Replay.open(read_request(command(*flags), {}))
    batches = [replay.batch(number) for number in (1, 2)]
    uncast = train_plainly(run.initial["weight"], batches, **architecture)[2]
    monkeypatch.setattr(PlainGpt, "linear", linear)
    losses, _, gradients, _ = train_plainly(run.initial["weight"], batches, **architecture)
    assert run.losses == pytest.approx(losses, rel=1e-4)
    assert distance(run.first_gradients, gradients) < 1e-3
    assert distance(run.first_gradients, uncast) > 3e-2


@pytest.mark.parametrize(
    ("flags", "spread"),
    [
        ("", "--recompute-activations --micro-batch-size 1 --optimizer-cpu-offload"),
        ("", f"{layout(tp=2)} --checkpoint-activations --checkpoint-num-layers 2"),
        ("", f"{layout(tp=2, pp=2)} --sequence-parallel --pipeline-schedule zb-h1"),
        ("", f"{layout(dp=2)} --zero-stage 3"),
        ("--no-fp8-wgrad", f"{layout(tp=2)} --sequence-parallel"),
        (LATENT, f"{layout(tp=2)} --sequence-parallel"),
        (EXPERTS, f"{layout(cp=2)} --expert-model-parallel-size 2"),
        (CHUNKED, f"{layout(tp=2)} --sequence-parallel"),
    ],
    ids=range(8),
)
def test_each_mechanism_gives_the_gradients_of_one_process(flags, spread):
    run, alone = train(FP8, flags, spread), train_once(FP8, flags)
    assert run.losses == pytest.approx(alone.losses, rel=1e-4)
    assert distance(run.first_gradients, alone.first_gradients) < 1e-2


def test_any_linear_layer_of_a_block_must_suit_fp8():
    with pytest.raises(UserError, match=r"a side of a linear layer in blocks\.0 is 24\."):
        train(FP8, LATENT, "--q-lora-rank 24")


def counted_casts(job, world):
    with (
        mock.patch.object(cpu, "cast_weights", wraps=cpu.cast_weights) as weights,
        mock.patch.object(cpu, "cast_rows", wraps=cpu.cast_rows) as rows,
    ):
        Trainer(job, world).run()
    return Counter(len(call.args[0]) for call in weights.call_args_list), rows.call_count


def test_a_weight_is_cast_once_a_step_and_only_three_operands_a_block_apart():
    ((weights, rows),) = on_ranks(counted_casts, FP8)
    steps, blocks, micro_batches = 2, 2, 4
    assert (weights, rows) == ({4: steps * blocks}, 3 * steps * blocks * micro_batches)


def step_with_an_infinite_gradient(job, world):
    trainer = Trainer(job, world)
    block = trainer.engine.layers[1].module
    block.mlp.up.register_full_backward_pre_hook(lambda _, grads: (grads[0].abs() * math.inf,))
    return next(trainer.iterations()).stats.overflowed, trainer.engine.optimizer.updates


def test_an_infinite_gradient_skips_the_update():
    flags = "--fp8-format e4m3 --disable-bias-linear"
    assert on_ranks(step_with_an_infinite_gradient, FP8, flags) == [(True, 0)]


def test_a_resumed_run_goes_on_exactly_or_says_that_its_precision_has_changed(tmp_path, capsys):
    keeping = f"--save {tmp_path} --load {tmp_path} --train-iters 4 --log-level info"
    first = train(FP8, keeping, "--exit-interval 2").losses
    rest = train(FP8, f"--load {tmp_path} --train-iters 4").losses
    assert first + rest == train(FP8, "--train-iters 4").losses
    capsys.readouterr()
    assert train("--num-layers 2", keeping).losses == pytest.approx(rest, rel=1e-2)
    assert "now in force: --fp8-format hybrid -> unset" in capsys.readouterr().out
