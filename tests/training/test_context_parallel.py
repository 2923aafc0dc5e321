"""Context parallelism in both forms, against one process."""

import dataclasses
import re
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from megatron import UserError
from megatron.cli import main
from megatron.config.flags.command_line import read_request
from megatron.model.batch import MicroBatch
from megatron.parallel.context import chunks_by_rank, joined
from megatron.parallel.group import Group
from megatron.training.job import prepare
from tests.harness import (
    LLAMA,
    assert_same_run,
    command,
    layout,
    on_ranks,
    perturbed,
    train,
    train_once,
)
from tests.hf.models import saved
from tests.inference.test_scoring import loss_of_windows
from tests.posttrain import rig
from tests.training.sweep import ARCHITECTURES, RECOMPUTATIONS
from tests.training.test_auto_layout import auto, losses
from tests.training.test_experts import EIGHT, ROUTINGS
from tests.training.test_own_branches import assert_same_metrics, centred

RUN = "--train-iters 2 --eval-iters 1 --split 95,5,0"
FORMS = "a2a", "allgather"
DOCUMENTS = ARCHITECTURES["documents"]
#: The sequence is past the original length, and a rank's part of it is not.
LONGROPE = """
    --position-embedding-type rope --rope-original-max-position-embeddings 12
    --longrope-short-factors 1 1 2 2 --longrope-long-factors 2 3 4 5
"""
slow = pytest.mark.slow


@given(st.integers(1, 5), st.integers(1, 3))
def test_the_ranks_hold_each_position_once_and_have_equal_causal_work(ranks, size):
    ids = torch.arange(2 * ranks * size).repeat(2, 1)
    whole = MicroBatch(ids, ids + 1, ids.float(), ids, ids.int(), 0)
    parts = [whole.cut(Group(rank, ranks)) for rank in range(ranks)]
    assert sorted(torch.cat([part.tokens[1] for part in parts]).tolist()) == ids[1].tolist()
    assert len({int(part.positions.sum()) for part in parts}) == 1
    for rank, part in enumerate(parts):
        assert part.tokens[0, 0] == rank * size and torch.equal(part.labels, part.tokens + 1)
        assert part.document_start is whole.document_start
    assert torch.equal(joined(chunks_by_rank(ids, ranks)), ids)


def output_of(*words):
    return subprocess.check_output([sys.executable, "-m", "megatron", *words], text=True)


def check(model, spread, form):
    run = train(RUN, model, spread, f"--cp-comm-type {form}", customize=perturbed)
    assert_same_run(run, train_once(RUN, model, customize=perturbed))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("model", "spread"),
    [
        (f"{DOCUMENTS} --window-size 4,0 --window-attn-skip-freq 2", layout(cp=2)),
        pytest.param(
            ARCHITECTURES["bloom"],
            f"{layout(tp=2, cp=2)} --sequence-parallel --zero-stage 3",
            marks=slow,
        ),
        pytest.param(LONGROPE, f"{layout(cp=4)} --attention-backend softmax", marks=slow),
        pytest.param(
            "--num-attention-heads 6 --kv-channels 8 --seq-length 12", layout(cp=3), marks=slow
        ),
    ],
    ids=["documents", "alibi", "longrope", "three ranks"],
)
def test_a_run_matches_one_process(model, spread, form):
    check(model, spread, form)


SPREADS = [
    f"{layout(pp=2, cp=2)} --pipeline-schedule gpipe --zero-stage 0",
    f"{layout(pp=2, dp=2, cp=2)} --pipeline-schedule 1f1b --zero-stage 2",
    f"{layout(tp=2, pp=2, cp=2)} --pipeline-schedule interleaved --sequence-parallel",
    f"{layout(pp=2, cp=2)} --pipeline-schedule zb-h1 --distributed-backend gloo",
    f"{layout(tp=2, pp=2, cp=2)} --pipeline-schedule zb-v --zero-stage 3",
    f"{layout(tp=2, cp=2)} --optimizer-cpu-offload",
]


@slow
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_architecture_schedule_and_recomputation(name, form):
    number, recomputations = list(ARCHITECTURES).index(name), [*RECOMPUTATIONS.values()]
    spread = SPREADS[number % len(SPREADS)], recomputations[number % len(recomputations)]
    check(ARCHITECTURES[name], " ".join(spread), form)


def counting_samples(gpt):
    *body, head = centred(gpt).layers
    head = dataclasses.replace(head, denominator=lambda b: b.loss_mask.new_tensor(len(b.tokens)))
    return dataclasses.replace(gpt, layers=(*body, head))


def test_auxiliary_losses_metrics_and_own_denominators_do_not_scale_with_the_ranks():
    """Pitfall: Megatron-LM's auxiliary gradient has been off by a factor of CP."""
    flags = f"{RUN} --num-layers 2 --eod-mask-loss"
    run = train(flags, layout(cp=2), customize=counting_samples)
    assert_same_run(run, expected := train(flags, customize=counting_samples))
    assert_same_metrics(run, expected)


def without_the_main_loss(gpt):
    *body, head = gpt.layers
    endless = dataclasses.replace(head, denominator=lambda batch: torch.tensor(torch.inf))
    return dataclasses.replace(gpt, layers=(*body, endless))


@slow
@pytest.mark.parametrize(
    ("routing", "spread"),
    [
        ("qwen", f"{layout(tp=2, cp=2)} --sequence-parallel"),
        ("deepseek", f"{layout(cp=4)} --expert-model-parallel-size 2 --checkpoint-activations"),
    ],
    ids=["qwen", "deepseek"],
)
def test_the_balancing_losses_alone_give_the_gradients_of_one_process(routing, spread):
    flags = RUN, EIGHT, "--init-method-std 0.2", ROUTINGS[routing][0]
    run, expected = (train(*flags, each, customize=without_the_main_loss) for each in (spread, ""))
    assert expected.losses == [0, 0] and min(expected.norms) > 0.01
    assert_same_run(run, expected)
    assert_same_metrics(run, expected)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("step", "flags", "spread"),
    [
        ("sft", "", layout(cp=2)),
        pytest.param(
            "sft", "--lora-rank 2", f"{layout(tp=2, cp=2)} --sequence-parallel", marks=slow
        ),
        pytest.param("reward", "", layout(cp=4), marks=slow),
        pytest.param("reward", "--reward-loss tokens", layout(pp=2, cp=2), marks=slow),
        pytest.param("dpo", "", f"{layout(tp=2, cp=2)} --micro-batch-size 1", marks=slow),
    ],
    ids=["sft", "lora", "reward", "reward by tokens", "dpo"],
)
def test_post_training_matches_one_process(step, flags, spread, form):
    """Its rows have all lengths, so most are padded."""
    run = rig.run(step, flags, spread, f"--cp-comm-type {form}")
    assert_same_run(run, expected := rig.run_once(step, flags) if flags else rig.run_once(step))
    if step != "sft":
        assert_same_metrics(run, expected)


@slow
@pytest.mark.parametrize("form", FORMS)
def test_a_text_has_the_same_perplexity(form):
    model = f"--pretrained-checkpoint {saved('llama')} --eval-only --eval-iters 1"
    spread = on_ranks(loss_of_windows, model, layout(cp=2), f"--cp-comm-type {form}")
    assert spread == pytest.approx(2 * on_ranks(loss_of_windows, model), rel=1e-5)


@slow
def test_a_checkpoint_moves_between_context_sizes(tmp_path):
    flags = f"--train-iters 3 --save {tmp_path} --load {tmp_path} --exit-interval 1"
    flags += " --check-replicas-interval 1"
    spreads = f"{layout(cp=2)} --zero-stage 3", layout(cp=4), layout(dp=2)
    chained = [loss for spread in spreads for loss in train(flags, spread).losses]
    assert chained == pytest.approx(train_once("--train-iters 3").losses, rel=1e-5)


@slow
@pytest.mark.parametrize(
    "flags",
    [
        layout(pp=2, cp=2),
        f"{layout(cp=3)} --num-attention-heads 6 --hidden-size 48 --seq-length 12 "
        "--scale-down --cp-comm-type a2a a2a a2a a2a",
    ],
    ids=["whole", "scaled down"],
)
def test_verify_passes(flags):
    said = output_of("verify", *command("--train-iters 2 --steps 1 --log-level info", flags))
    assert "all-to-all attention" in said and re.search(r"x CP \d .* matches one process", said)


@slow
def test_an_automatic_layout_keeps_the_context_size(tmp_path):
    flags = f"--nproc 5 --context-parallel-size 2 --metrics-file {tmp_path}/metrics"
    assert "x CP 2 x" in output_of("pretrain", *auto(flags))
    assert losses(tmp_path / "metrics") == pytest.approx(train("--train-iters 4").losses, rel=1e-5)


def request_for(*flags):
    return read_request(command("--train-iters 1", *flags), {})


def test_other_megatrons_spellings():
    request = request_for("--ds-sequence-parallel-size 2 --nproc 4 --zero-stage 2")
    assert (str(request.topology), request.notices) == ("TP 1 x CP 2 x PP 1 x DP 2", ())
    (notice,) = request_for(layout(cp=2), "--cp-comm-type p2p A2A p2p a2a+p2p").notices
    assert notice.startswith("--cp-comm-type p2p a2a+p2p runs as the zig-zag form")
    assert request_for("--cp-comm-type p2p").notices == (
        "These have no effect here: --cp-comm-type",
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--nproc 3", "needs a multiple of 2 ranks, but the job has 3.* to 1, 1 and 1"),
        ("--seq-length 14", "a multiple of 4, not 14. Use --seq-length 16"),
        (f"{layout(tp=4, cp=2)} --sequence-parallel --seq-length 12", "a multiple of 8, not 12"),
        ("--cp-comm-type ring", "has 'ring'. Use one of a2a, p2p"),
        ("--cp-comm-type a2a p2p", "has 2 values. Give one, or one for each of the 4 layers"),
        (f"{LLAMA} {layout(tp=2, cp=2)} --cp-comm-type a2a", "does not divide the 1 on each"),
    ],
    ids=range(6),
)
def test_what_cannot_be_shared_is_refused(flags, message):
    with pytest.raises(UserError, match=message):
        request_for(layout(cp=2), flags)


class Pooling(nn.Module):
    def __init__(self, context):
        super().__init__()

    def forward(self, x, batch):
        return x.cumsum(1)


def test_a_layer_that_mixes_positions_itself_is_refused():
    request = request_for(layout(cp=2))
    with pytest.raises(UserError, match=r"layer blocks\.0 may need whole samples"):
        prepare(request, lambda gpt: gpt.with_blocks(mlp=Pooling))


def test_generation_and_ppo_are_refused():
    for words in (
        ["generate", "--load", str(saved("gpt2")), "--prompt", "1 2"],
        ["ppo", *rig.command("ppo", "--reward-checkpoint", saved("gpt2"))],
    ):
        with pytest.raises(SystemExit, match="one position, which --context-parallel-size cannot"):
            main([*words, *layout(cp=2).split()])
