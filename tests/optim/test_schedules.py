"""The learning rate and the loss scale."""

import json
import math

import pytest

from megatron import UserError
from megatron.config.flags.command_line import read_request
from megatron.config.optimizer import PrecisionConfig
from megatron.optim.learning_rate import LearningRateSchedule
from megatron.optim.loss_scale import LossScale
from megatron.training.batch_schedule import BatchSchedule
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


@pytest.mark.parametrize(
    ("flags", "rates"),
    [
        ("", {0: 1, 400: 0.6, 800: 0.2, 900: 0.2}),
        ("--lr-warmup-iters 10", {0: 0, 40: 0.5, 80: 1, 440: 0.6}),
        ("--lr-warmup-fraction 0.25 --lr-decay-style constant", {100: 0.5, 5000: 1}),
        ("--lr-decay-style cosine --lr-decay-samples 300", {100: 0.8, 150: 0.6, 301: 0.2}),
        ("--lr-decay-tokens 3200 --lr-warmup-samples 20", {20: 1, 110: 0.6, 200: 0.2}),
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
