"""The learning rate and the loss scale."""

import itertools
import json
import math
import typing
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron import UserError
from megatron.config.batch import BatchConfig
from megatron.config.flags.command_line import read_request
from megatron.config.optimizer import DecayStyle, LearningRateConfig, PrecisionConfig, WsdStyle
from megatron.optim.learning_rate import LearningRateSchedule
from megatron.optim.loss_scale import LossScale
from megatron.training.batch_schedule import BatchSchedule
from tests import megatron_core
from tests.harness import command


def config_of(flags):
    return read_request(command("--lr-decay-style linear", flags), {}).config


def schedule_of(flags):
    config = config_of(flags)
    return LearningRateSchedule.of(config.learning_rate, config.batch)


def test_golden_learning_rates_and_ramps(megatron_data):
    golden = json.loads((megatron_data / "golden.json").read_text())
    for case in golden["lr"] + golden["rampup"]:
        batch_schedule = BatchSchedule().continued(config_of(case["flags"]).batch, 1)
        assert batch_schedule.last_iteration == case["train_iters"]
        for iteration, consumed, rate in case.get("points", ()):
            assert batch_schedule.consumed(iteration) == consumed
            assert schedule_of(case["flags"])(consumed) == pytest.approx(rate, rel=1e-12)
        if "changes" in case:
            changes = [[s.iterations + 1, s.samples, s.batch_size] for s in batch_schedule.spans]
            assert changes == case["changes"]
            assert batch_schedule.consumed(case["train_iters"]) == case["consumed_at_end"]


WSD = "--lr-decay-style wsd --lr-wsd-decay-iters 20"
ROOT = "--lr-decay-style inverse-square-root"


@pytest.mark.parametrize(
    ("flags", "rates"),
    [
        ("", {0: 1, 400: 0.6, 800: 0.2, 900: 0.2}),
        ("--lr-warmup-iters 10", {0: 0, 40: 0.5, 80: 1, 440: 0.6}),
        ("--lr-warmup-fraction 0.25 --lr-decay-style constant", {100: 0.5, 5000: 1}),
        ("--lr-decay-style cosine --lr-decay-samples 300", {100: 0.8, 150: 0.6, 301: 0.2}),
        ("--lr-decay-tokens 3200 --lr-warmup-samples 20", {20: 1, 110: 0.6, 200: 0.2}),
        ("--lr-warmup-tokens 320 --lr-decay-tokens 3200", {10: 0.5, 20: 1, 110: 0.6}),
        ("--lr-warmup-tokens 3200", {100: 0.5, 200: 1, 201: 0.799, 400: 0.6}),
        ("--lr-warmup-iters 10 --lr-warmup-init 0.5", {0: 0.5, 40: 0.75, 80: 1}),
        (f"{ROOT} --lr-warmup-samples 10", {5: 0.5, 40: 0.5, 160: 0.25, 640: 0.2}),
        (f"{ROOT} --lr-warmup-tokens 1600", {400: 0.5, 800: 8**-0.5, 801: 0.2}),
        (ROOT, {0: 1, 4: 0.5}),
        ("--step-batch-size-schedule 0:2 64:8 --lr-warmup-iters 10", {40: 0.5, 440: 0.6}),
        (WSD, {640: 1, 720: 0.2 + 0.8 * (math.sqrt(2) - 1), 800: 0.2}),
        (f"{WSD} --lr-wsd-decay-style minus_sqrt", {680: 0.6}),
        (f"{WSD} --lr-wsd-decay-style linear", {680: 0.8}),
        (f"{WSD} --lr-wsd-decay-style cosine", {720: 0.6}),
    ],
)
def test_rates_worked_out_by_formula(flags, rates):
    schedule = schedule_of(f"--train-iters 100 --lr 1 --min-lr 0.2 {flags}")
    assert {samples: schedule(samples) for samples in rates} == pytest.approx(rates)


def test_a_warm_up_longer_than_the_decay_is_refused():
    with pytest.raises(UserError, match="warms up for 800 samples, but its decay ends at 80"):
        schedule_of("--train-iters 10 --lr-warmup-iters 100")


@st.composite
def settings(draw):
    """The flags of a schedule over 1,000 samples, by field name."""
    share, peak = st.floats(0, 1), draw(st.floats(1e-5, 1))
    decoupled = draw(st.floats(1e-5, 1))
    return {
        "lr": peak,
        "min_lr": peak * draw(share),
        "lr_warmup_init": peak * draw(share),
        "decoupled_lr": decoupled,
        "decoupled_min_lr": draw(st.none() | st.floats(0, decoupled)),
        "lr_decay_style": draw(st.sampled_from(typing.get_args(DecayStyle))),
        "lr_warmup_samples": draw(st.integers(0, 300)),
        "lr_decay_samples": draw(st.integers(600, 1000)),
        "lr_wsd_decay_samples": draw(st.integers(1, 300)),
        "lr_wsd_decay_style": "linear",
    }


def schedule_with(flags):
    batch = BatchConfig(seq_length=2, micro_batch_size=1, global_batch_size=1, train_samples=1000)
    return LearningRateSchedule.of(LearningRateConfig(**flags), batch)


def by_interpolation(flags, peak, lowest, at):
    warmup, end = flags["lr_warmup_samples"], flags["lr_decay_samples"]
    if warmup and at <= warmup:
        return np.interp(at, [0, warmup], [flags["lr_warmup_init"], peak])
    if (style := flags["lr_decay_style"]) == "constant" or at == 0:
        return peak
    if style == "inverse-square-root":
        return max(lowest, peak * (at / (warmup or 1)) ** -0.5 * (at <= end))
    start = end - flags["lr_wsd_decay_samples"] if style == "WSD" else warmup
    done = np.interp(at, [start, end], [0, 1])
    done = math.sin(done * math.pi / 2) ** 2 if style == "cosine" else done
    return peak * (1 - done) + lowest * done


@given(settings(), st.integers(0, 1100))
def test_both_rates_equal_an_independent_formula(flags, at):
    peak, lowest = flags["decoupled_lr"], flags["decoupled_min_lr"]
    lowest = flags["min_lr"] if lowest is None else lowest
    expected = (
        by_interpolation(flags, flags["lr"], flags["min_lr"], at),
        by_interpolation(flags, peak, lowest, at),
    )
    assert tuple(schedule_with(flags).rates(at)) == pytest.approx(expected, rel=1e-9, abs=1e-12)


@pytest.mark.slow
def test_both_rates_equal_those_of_megatron_core():
    rest = {"lr": 1, "min_lr": 0.1, "decoupled_lr": 3, "lr_decay_samples": 900}
    options = {
        "lr_decay_style": typing.get_args(DecayStyle),
        "lr_wsd_decay_style": typing.get_args(WsdStyle),
        "lr_wsd_decay_samples": [200],
        "lr_warmup_samples": [0, 100],
        "lr_warmup_init": [0, 0.3],
        "decoupled_min_lr": [None, 0, 1.5],
    }
    values = itertools.product(*options.values())
    cases = [dict(zip(options, each, strict=True)) | rest for each in values]
    printed = megatron_core.run(Path(__file__).with_name("core_rates.py"), json.dumps(cases))
    for flags, theirs in zip(cases, json.loads(printed.splitlines()[-1]), strict=True):
        ours = [*map(schedule_with(flags).rates, range(0, 1000, 20))]
        np.testing.assert_allclose(ours, theirs, rtol=1e-12, atol=1e-15)


def test_a_schedule_that_an_earlier_release_stored_equals_that_of_its_flags():
    manifest = Path(__file__).parents[1] / "checkpoint/format_1/iter_0000003/manifest.json"
    stored = LearningRateSchedule(**json.loads(manifest.read_text())["run"]["learning_rate"])
    assert stored == schedule_of("--train-iters 6 --lr 0.01 --lr-decay-style cosine")


@pytest.mark.parametrize(
    ("flags", "unused"),
    [
        ("--lr-warmup-init 1e-4 --decoupled-min-lr 0", "--decoupled-min-lr --lr-warmup-init"),
        ("--lr-warmup-tokens 8 --lr-decay-tokens 80 --lr-warmup-iters 1", "--lr-warmup-iters"),
    ],
)
def test_rates_without_effect_are_named(flags, unused):
    assert config_of(f"--train-iters 9 {flags}").learning_rate.unused_flags() == unused.split()


@pytest.mark.parametrize("flags", ["--lr-warmup-init 1", "--decoupled-min-lr 2 --decoupled-lr 1"])
def test_a_rate_above_its_peak_is_refused(flags):
    with pytest.raises(UserError, match=f"{flags.split()[0]} .* is above"):
        config_of(f"--train-iters 9 {flags}")


def scales(steps, **flags):
    config, values = PrecisionConfig(fp16=True, **flags), []
    scale = LossScale.initial(config)
    for step in steps:
        scale = scale.after_step(config, overflowed=step == "x")
        values.append(scale.value)
    return values


def test_the_loss_scale_halves_after_its_hysteresis_and_doubles_after_a_window():
    flags = {"initial_loss_scale": 16, "loss_scale_window": 3, "min_loss_scale": 4}
    assert scales("x..xxx...xx", **flags) == [16, 16, 16, 8, 4, 4, 4, 4, 8, 8, 4]


def test_a_fixed_loss_scale_stays():
    assert scales("xxx...", loss_scale=12, loss_scale_window=1) == [12] * 6
