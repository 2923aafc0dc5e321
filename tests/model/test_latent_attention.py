"""What latent attention's flags mean. The tests of layouts and of families check its maths."""

import dataclasses
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron import Attention, CoreAttention, LayerContext, UserError
from megatron.cli import main
from megatron.config.flags.command_line import read_request
from megatron.config.model import ModelConfig
from megatron.config.posttrain import LoraConfig
from megatron.model.gpt import gpt
from megatron.model.sketch import declarations, unread_flags
from megatron.posttrain.lora import with_adapters
from tests.harness import LATENT, assert_same_run, command, layout, train, train_once

YARN = "--rotary-scaling-factor 40 --mscale-all-dim 0.7"


def request_of(*flags):
    return read_request(command("--train-iters 1", *flags), {})


def model_of(*flags):
    return request_of(LATENT, *flags).config.model


@pytest.mark.parametrize("positions", ["rope", "yarn", "none", "none --rope-type yarn"])
def test_a_factor_is_yarns_under_any_of_megatrons_spellings(positions):
    model = model_of(YARN, f"--position-embedding-type {positions} --num-attention-heads 5")
    assert model.canonical() == model_of(YARN, "--num-attention-heads 5").canonical()
    whole = 1 + 0.07 * math.log(40)
    assert model.rope_scaling == "yarn" and model.original_length == 4096
    assert model.score_scale == pytest.approx(whole**2 / math.sqrt(8 + 4))
    assert model.rotary_gain == pytest.approx((1 + 0.1 * math.log(40)) / whole)


def test_a_later_run_can_change_the_factor_or_drop_yarn():
    def under(**given):
        return ModelConfig.from_stored(model_of(YARN, "--mscale 0.7").canonical_under(given))

    longer = model_of(YARN, "--mscale 0.7 --rotary-scaling-factor 80")
    assert under(rotary_scaling_factor=80).canonical() == longer.canonical()
    assert under(rope_type="rope").canonical() == model_of().canonical()


@given(
    st.fixed_dictionaries(
        {"rotary_scaling_factor": st.sampled_from([1, 4])},
        optional={
            "position_embedding_type": st.sampled_from(["none", "yarn"]),
            **dict.fromkeys(["mscale", "mscale_all_dim"], st.sampled_from([0, 0.7, 1])),
            **dict.fromkeys(["softmax_scale", "rotary_attention_factor"], st.just(0.3)),
        },
    )
)
def test_the_canonical_flags_make_the_same_model(changes):
    model = dataclasses.replace(model_of(), **changes)
    again = ModelConfig.from_stored(model.canonical())
    assert again.canonical() == model.canonical()
    assert again.score_scale == model.score_scale
    assert again.rotary_gain == pytest.approx(model.rotary_gain)


@pytest.mark.parametrize(
    ("flags", "idle"),
    [
        ("--q-lora-rank 8 --rope-type rope", "--q-lora-rank --rope-type"),
        (f"{LATENT} --kv-channels 128 --rotary-interleaved", "--kv-channels --rotary-interleaved"),
        (f"{LATENT} --rope-type rope --rotary-scaling-factor 4", "--rotary-scaling-factor"),
        (f"{LATENT} {YARN} --rotary-attention-factor 2 --mscale 2", "--mscale"),
    ],
)
def test_flags_without_effect_are_reported(flags, idle):
    assert request_of(flags).config.model.unused_flags() == idle.split()


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--rope-type yarn", "Without that, use --position-embedding-type yarn"),
        ("--multi-latent-attention", "needs --position-embedding-type rope"),
        (f"{LATENT} --group-query-attention", "Drop --group-query-attention"),
        (f"{LATENT} --qk-pos-emb-head-dim 3", "Make --qk-pos-emb-head-dim even"),
        (f"{LATENT} --rotary-percent 0.5", "--rotary-percent exclude each other"),
        (f"{LATENT} --add-qkv-bias", "--add-qkv-bias exclude each other"),
        (f"{LATENT} {YARN} --rope-type rope", r"Replace it by --softmax-scale 0\.45"),
    ],
)
def test_what_it_cannot_follow_is_refused(flags, reason):
    with pytest.raises(UserError, match=reason):
        request_of(flags)


def adapted(gpt):
    return with_adapters(gpt, model_of(), LoraConfig(lora_rank=2), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("split", ["", "--sequence-parallel"])
def test_adapters_train_alike_under_tp(split):
    run = f"{LATENT} --train-iters 3 --num-layers 1 --init-method-std 0.2"
    alone, shared = (
        train_once(run, customize=adapted),
        train(run, layout(2), split, customize=adapted),
    )
    assert_same_run(shared, alone)
    assert alone.first_gradients["blocks.0.attention.kv_down.lora_b"].abs().min() > 0


@pytest.mark.slow
def test_verify_scales_deepseeks_sizes_down():
    sizes = "--hidden-size 7168 --q-lora-rank 65536 --kv-lora-rank 65536 --qk-head-dim 65536"
    run = "--train-iters 9 --steps 1 --scale-down --sequence-parallel"
    main(["verify", *command(run, LATENT, YARN, sizes, layout(2))])


def test_an_own_attention_takes_the_heads_but_not_the_latents():
    def unread(attention):
        model = gpt(config, 8).with_blocks(attention=attention)
        return unread_flags(declarations(model, LayerContext(config)), config)

    config = model_of()
    assert "--kv-lora-rank" in unread(CoreAttention)
    assert "--multi-latent-attention" not in unread(CoreAttention)
    with pytest.raises(UserError, match="cannot be latent attention"):
        unread(Attention)
