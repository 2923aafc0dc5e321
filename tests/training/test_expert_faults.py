"""The faults that other trainers have shipped with experts. Each test names the report."""

import dataclasses
import math
from functools import partial
from unittest import mock

import pytest
import torch

from megatron import UserError
from megatron.model.batch import MicroBatch
from megatron.model.router import Router
from megatron.training.loop import Trainer
from tests.harness import (
    assert_same_run,
    assert_same_tensors,
    joined,
    layout,
    on_ranks,
    record_trainer,
    train,
    train_once,
)
from tests.training.test_experts import EP2, ETP1

RUN = """
    --num-layers 2 --train-iters 2 --init-method-std 0.2 --num-experts 4 --moe-ffn-hidden-size 16
"""
BIASED = "--moe-router-score-function sigmoid --moe-router-enable-expert-bias"
BALANCED = """
    --moe-router-load-balancing-type aux_loss seq_aux_loss global_aux_loss --moe-z-loss-coeff 0.1
    --moe-aux-loss-coeff 0.3 0.2 0.1 --moe-aux-loss-samples 2
"""
slow = pytest.mark.slow


def routers(trainer):
    modules = (module for layer in trainer.engine.layers for module in layer.module.modules())
    return [module for module in modules if isinstance(module, Router)]


def gradients(run, part):
    found = {name: each for name, each in run.first_gradients.items() if part in name}
    assert found and all(each.norm() > 1e-4 for each in found.values())
    return found


@pytest.mark.parametrize("part", [".experts.", ".router."])
def test_gradients_do_not_change_with_ep(part):
    """DeepSpeed 5259 and pytorch 160285 (experts); transformers 48687 (router).

    There is no balancing loss, so the router learns only from what returns from the experts.
    """
    run, expected = train_once(RUN, layout(dp=2), EP2), train_once(RUN)
    assert_same_tensors(gradients(run, part), gradients(expected, part))
    assert_same_run(run, expected)


@slow
@pytest.mark.parametrize(
    "spread", [f"{layout(tp=2)} {ETP1}", f"{layout(tp=2, dp=2)} {EP2}"], ids=["etp1", "ep2"]
)
def test_the_norm_counts_each_expert_once_and_replicas_agree(spread):
    """Megatron-LM 5916."""
    run = train(RUN, spread, "--check-replicas-interval 1")
    whole, of_experts = (
        math.hypot(*(each.norm() for each in found.values()))
        for found in (run.first_gradients, gradients(run, ".experts."))
    )
    assert run.norms[0] == pytest.approx(whole, rel=1e-5) and of_experts > whole / 10
    assert_same_run(run, train_once(RUN))


def without_the_main_loss(gpt):
    head = dataclasses.replace(gpt.layers[-1], denominator=lambda batch: torch.tensor(torch.inf))
    return dataclasses.replace(gpt, layers=(*gpt.layers[:-1], head))


@pytest.mark.parametrize(
    "spread",
    [
        layout(cp=2),
        pytest.param(layout(tp=2), marks=slow),
        pytest.param(f"{layout(tp=2, cp=2)} --sequence-parallel {EP2}", marks=slow),
    ],
    ids=["cp", "tp", "both"],
)
def test_the_auxiliary_gradient_scales_with_neither_tp_nor_cp(spread):
    """Megatron-LM 5047 and 1652."""
    flags = f"{RUN} {BALANCED} --train-iters 1 --eod-mask-loss"
    run = train(flags, spread, customize=without_the_main_loss)
    expected = train_once(flags, customize=without_the_main_loss)
    assert expected.losses == [0]
    assert_same_tensors(gradients(run, ".router."), gradients(expected, ".router."))
    assert_same_run(run, expected)


def bias_after_close_counts(job, world):
    trainer = Trainer(job, world)
    router, table = routers(trainer)[0], trainer.engine.metrics
    choices = (torch.arange(40_840 + 40_841) >= 40_840).long().view(1, -1)
    batch = MicroBatch(choices, choices, torch.ones(choices.shape), choices, None, 0)
    router.expert_bias.fill_(1)
    table.is_recording = True
    router.balancer(None, None, choices.unsqueeze(2), batch)
    table.reduce(world.everyone)
    table.after_update()
    return router.expert_bias.tolist()


def test_one_token_in_forty_thousand_moves_the_bias_in_bf16():
    """Megatron-LM 7081."""
    (bias,) = on_ranks(bias_after_close_counts, RUN, BIASED, "--num-experts 2 --bf16")
    assert bias == pytest.approx([1.001, 0.999])


def sums_of_counts(job, world):
    trainer, sums = Trainer(job, world), []
    callbacks = trainer.engine.metrics.tally_callbacks
    callbacks += [(name, lambda counts: sums.append(counts.sum().item())) for name, _ in callbacks]
    trainer.run()
    return sums


@pytest.mark.parametrize(
    "spread", ["", pytest.param(f"{layout(tp=2, cp=2)} {EP2}", marks=slow)], ids=["alone", "spread"]
)
def test_counts_sum_to_k_times_the_tokens_with_recomputation_and_validation(spread):
    """torchtitan 1593. Two layers have two tallies each, in two steps."""
    flags = "--checkpoint-activations --eval-iters 1 --eval-interval 1"
    for sums in on_ranks(sums_of_counts, RUN, BIASED, BALANCED, flags, spread):
        assert sums == [2 * 8 * 16] * 8


def all_to_the_first_expert(job, world):
    """Fresh tensors hold NaN, and so does a bucket's memory when it returns."""
    resize = torch.UntypedStorage.resize_

    def spoiling(storage, size):
        was_empty = not storage.nbytes()
        resize(storage, size)
        return storage.fill_(255) if was_empty else storage

    torch.use_deterministic_algorithms(True)
    try:
        with mock.patch.object(torch.UntypedStorage, "resize_", spoiling):
            trainer = Trainer(job, world)
            for router in routers(trainer):
                router.expert_bias[0] = 10
            assert torch.empty(2).isnan().all()
            return record_trainer(trainer)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    "spread",
    [
        f"{layout(dp=2)} --micro-batch-size 4",
        *(pytest.param(f"{layout(dp=4)} --zero-stage {stage}", marks=slow) for stage in range(4)),
        pytest.param(f"{layout(2, 2, 2)} --pipeline-schedule zb-h1", marks=slow),
    ],
    ids=["late gradients", "zero0", "zero1", "zero2", "zero3", "zb-h1"],
)
def test_idle_experts_and_ranks_skip_no_collective_and_read_no_fresh_memory(spread):
    """DeepSpeed 5066 and PaddleFormers 3010 (idle); MSLK 158 and pytorch 193633 (NaN)."""
    flags = RUN, BIASED, "--moe-router-topk 1"
    run = joined(on_ranks(all_to_the_first_expert, *flags, spread, EP2))
    assert_same_run(run, joined(on_ranks(all_to_the_first_expert, *flags)))
    assert [step.metrics["idle_experts"] for step in run.iterations] == [2 * 3] * 2
    assert not any(each[1:].any() for each in gradients(run, ".experts.").values())


@slow
@pytest.mark.parametrize(
    ("pattern", "spread"),
    [
        ("[0,0,1,1]", layout(pp=2)),
        ("[0,0,1,1]", f"{layout(pp=2, dp=2)} {EP2}"),
        ("[1,1,0,0]", f"{layout(tp=2, pp=2)} {ETP1} --zero-stage 3"),
    ],
    ids=["pp", "ep", "etp"],
)
def test_a_stage_without_experts_does_not_hang(pattern, spread):
    """The notes of Megatron-LM 0.11."""
    flags = f"{RUN} {BIASED} {BALANCED} --num-layers 4 --moe-layer-freq {pattern}"
    run, expected = train(flags, spread), train_once(flags)
    assert_same_run(run, expected)
    assert run.iterations[-1].metrics == pytest.approx(expected.iterations[-1].metrics, rel=1e-4)


def with_tied_logits(job, world):
    trainer = Trainer(job, world)
    for router in routers(trainer):
        router.weight.detach()[1:3] = router.weight.detach()[0]
    return record_trainer(trainer)


@pytest.mark.parametrize("spread", ["", pytest.param(f"{layout(dp=2)} {EP2}", marks=slow)])
def test_recomputation_repeats_the_dispatch_despite_ties_and_jitter(spread):
    """Automodel 3325. Three experts tie for two places."""
    plain, recomputed = (
        joined(on_ranks(with_tied_logits, RUN, "--moe-input-jitter-eps 0.5", spread, more))
        for more in ("", "--checkpoint-activations")
    )
    weight = plain.initial["weight"]["blocks.0.mlp.router.weight"]
    assert torch.equal(weight[0], weight[2])
    assert_same_tensors(recomputed.final, plain.final, rtol=0, atol=0)


def with_a_copy_altered(job, world, path):
    trainer = Trainer(job, world)
    if world.is_last:
        trainer.engine.layers[1].module.state_dict()[path].view(-1)[0] += 0.125
    trainer.run()


@slow
@pytest.mark.parametrize("path", ["mlp.router.expert_bias", "mlp.experts.up.weight"])
def test_the_check_of_replicas_names_an_expert_or_a_bias_that_has_drifted(path):
    spread = f"{layout(dp=4)} {EP2}" if "experts" in path else layout(dp=2)
    flags = RUN, BIASED, spread, "--zero-stage 0 --check-replicas-interval 1"
    with pytest.raises(UserError, match=f"differ: blocks.0.{path}. Resume"):
        on_ranks(partial(with_a_copy_altered, path=path), *flags)


def test_validation_alone_needs_whole_sets_of_samples_too():
    with pytest.raises(UserError, match="samples 2 does not divide --micro-batch-size 1"):
        train(RUN, BALANCED, "--eval-only --eval-iters 1 --micro-batch-size 1")


@slow
def test_offloaded_experts_train_alike():
    spread = f"{layout(dp=4)} {EP2} --optimizer-cpu-offload --zero-stage 2"
    assert_same_run(train(RUN, spread, "--check-replicas-interval 1"), train_once(RUN))
