"""`megatron verify` on mixtures of experts: flipped ties pass, and faults in routing do not."""

import itertools
import re
from functools import partial
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron import UserError
from megatron.cli import main
from megatron.config.flags.command_line import read_request
from megatron.model.context import LayerContext
from megatron.model.metrics import Tally
from megatron.model.router import Router
from megatron.parallel.group import LayerGroups
from megatron.pipeline import proof
from megatron.pipeline.lowering import lower
from megatron.pipeline.timeline import Deadlock
from megatron.training import verify as verifying
from megatron.training.routes import Flips, gaps_to_a_tie
from megatron.training.scale_down import scaled_down
from tests.harness import LATENT, LLAMA, command, layout, on_ranks
from tests.model.test_declarations import MODEL
from tests.plain_experts import PlainExperts
from tests.planner.census import workload
from tests.training.test_experts import DEEPSEEK, EIGHT, EP2, ETP1

RUN = f"--train-iters 9 --init-method-std 0.2 {EIGHT} {DEEPSEEK}"
ROUNDED = f"{RUN} --bf16 {layout(tp=2)} --sequence-parallel {ETP1} {EP2} --checkpoint-activations"
slow = pytest.mark.slow


def logged(job, world):
    with mock.patch.object(verifying, "log") as log:
        verifying.verify(job, world, steps=2)
    return "\n".join(call.args[0] for call in log.info.call_args_list)


def flips_of(*flags):
    found = re.findall(r"(\d+) of (\d+) choices", on_ranks(logged, *flags)[-1])
    assert len(found) == 2
    return [tuple(map(int, each)) for each in found]


def test_ties_that_bf16_flips_are_counted_and_are_no_fault():
    flipped, choices = zip(*flips_of(ROUNDED), strict=True)
    # Three routers choose, and so do their balancers. Recomputation counts for nothing.
    assert choices == (6 * 8 * 16,) * 2 and sum(flipped) > 0


def without_replay(job, world):
    verifying.RouteReplayer = verifying.RouteRecorder = lambda _: mock.Mock(
        take=dict, flips=lambda _: {}
    )
    verifying.verify(job, world, steps=2)


@slow
def test_without_the_replay_those_ties_would_fail_the_check():
    with pytest.raises(UserError, match=r"the gradient of .* differs"):
        on_ranks(without_replay, ROUNDED)


@slow
@pytest.mark.parametrize(
    "flags",
    [
        f"{layout(2, 2, cp=2)} {EP2} --sequence-parallel --pipeline-schedule zb-v",
        f"{layout(tp=2, dp=2)} {EP2} --step-batch-size-schedule 0:4 64:8 --zero-stage 3",
        f"{layout(dp=2)} {EP2} --fp16 --initial-loss-scale 1e6",
    ],
    ids=["context", "growing batch", "fp16"],
)
def test_each_rank_gets_the_choices_of_its_own_tokens(flags):
    for flipped, choices in flips_of(RUN, flags):
        assert flipped <= choices / 100


@slow
def test_a_scaled_down_model_keeps_its_experts_and_its_sets_of_samples():
    huge = f"""
        {LLAMA} {LATENT} --num-query-groups 4 --num-layers 61 --hidden-size 7168 --num-experts 16
        --moe-layer-freq [0]*3+[1]*58 --moe-ffn-hidden-size 1048576 --moe-aux-loss-coeff 0.1
        --moe-shared-expert-intermediate-size 1048576 --moe-aux-loss-samples 2 --train-iters 9
    """
    flags = command(huge, layout(cp=2), EP2)
    request = read_request(flags, {})
    tiny = scaled_down(request.config, request.topology, 1)
    assert (tiny.model.experts, tiny.model.expert_layers) == (16, (True, False))
    assert (tiny.model.expert_size, tiny.batch.micro_batch_size) == (32, 2)
    main(["verify", *flags, "--scale-down", "--steps", "1"])


def with_a_skewed_router(job, world):
    """The first rank holds no reference."""
    choose = Router.choose
    if world.rank == 0:
        Router.choose = lambda self, scores, batch: choose(self, scores.roll(1, -1), batch)
    verifying.verify(job, world, steps=1)


def with_counts_left_out(job, world):
    if world.rank == 0:
        count = Tally.__call__
        Tally.__call__ = lambda self, counts: "wishes" in self.name or count(self, counts)
    verifying.verify(job, world, steps=1)


@pytest.mark.parametrize(
    ("work", "message"),
    [
        (with_a_skewed_router, r"blocks\.1\.mlp\.router chooses other experts .* at a gap of"),
        pytest.param(with_counts_left_out, r"router\.balancer\.shares differs", marks=slow),
    ],
    ids=["choices", "counts"],
)
def test_a_planted_fault_that_the_replay_would_hide_is_found(work, message):
    with pytest.raises(UserError, match=message):
        on_ranks(work, ROUNDED)


def test_more_flips_than_near_ties_are_a_fault():
    Flips(1000, 20, 20, 1e-3).judge("router", 1e-3)
    with pytest.raises(UserError, match="for 30 of 1000 tokens, but only 20 are near a tie"):
        Flips(1000, 30, 20, 1e-3).judge("router", 1e-3)


@given(st.integers(0, 999), st.sampled_from([(1, None), (3, None), (4, (4, 2)), (3, (2, 1))]))
def test_no_change_within_half_the_gap_flips_a_choice(seed, routing):
    (top, groups), generator = routing, torch.Generator().manual_seed(seed)
    scores, noise = torch.randn(2, 1, 6, 8, dtype=torch.float64, generator=generator)
    marked, gaps = partial(PlainExperts(top).marked, groups=groups), gaps_to_a_tie(scores, *routing)
    assert torch.equal(marked(scores + 0.499 * gaps * noise.sign()), chosen := marked(scores))
    if not groups:
        assert (marked(scores - 1.001 * gaps * chosen) != chosen).any(-1).all()


@pytest.mark.parametrize("axis", ["ep", "etp", "cp"])
@pytest.mark.parametrize("schedule", ["1f1b", "zb-v"])
def test_the_proof_covers_the_messages_of_experts_and_contexts(axis, schedule, monkeypatch):
    """The first stage has no experts."""
    work = workload(
        MODEL,
        f"{EIGHT} --moe-layer-freq [0,0,1,1] --tensor-model-parallel-size 2 {EP2}",
        "--context-parallel-size 2 --pipeline-model-parallel-size 2",
        f"--pipeline-schedule {schedule}",
    )
    context = LayerContext.of(work.config, LayerGroups.unconnected(work.topology))
    declared, schedule = work.layout.collectives(context), work.layout.schedule
    assert {each.during for each in declared[-1] if each.axis == axis} == {"F", "B"}
    proof.prove(schedule, programs := lower(schedule, 2), 2, declared)

    def skipping(mesh, schedule, programs, axes, rank, operations=proof._operations):
        if rank in (0, mesh.size - 1):
            axes = {key: list(itertools.filterfalse(axis.__eq__, own)) for key, own in axes.items()}
        return operations(mesh, schedule, programs, axes, rank)

    monkeypatch.setattr(proof, "_operations", skipping)
    with pytest.raises(Deadlock):
        proof.prove(schedule, programs, 2, declared)
