"""Mixtures of experts: their syncs, messages, binaries and graphs."""

import pytest

from tests.null_gpu.harness import LLAMA, NO_DROPOUT, assert_sound, layout, on_ranks, rig, run
from tests.null_gpu.test_graphs import later_micro_batch
from tests.null_gpu.test_kernel_check import megatron, unchecked
from tests.null_gpu.test_training import RUN, assert_steady

LAYERS, MICRO_BATCHES = 2, 2
MIXTURE = f"""
    {RUN} --num-layers {LAYERS} --num-experts 4 --moe-ffn-hidden-size 32 --moe-aux-loss-coeff 0.01
    --moe-z-loss-coeff 0.001
"""
DEEPSEEK = f"""
    --bf16 {LLAMA} {NO_DROPOUT} --moe-router-score-function sigmoid --moe-router-enable-expert-bias
    --moe-router-num-groups 2 --moe-router-group-topk 1 --moe-shared-expert-intermediate-size 48
    --moe-router-load-balancing-type seq_aux_loss global_aux_loss --moe-aux-loss-coeff 0.1 0.1
"""
EP2 = "--nproc 2 --expert-model-parallel-size 2"
SETTINGS = {
    "biases": "--bf16",
    "deepseek": DEEPSEEK,
    "no graphs": f"{DEEPSEEK} --cuda-graph-impl none",
    "deterministic": f"{DEEPSEEK} --deterministic-mode",
    "tp": f"{DEEPSEEK} {layout(tp=2)} --sequence-parallel",
    "zb-h1": f"{DEEPSEEK} {layout(pp=2)} --pipeline-schedule zb-h1",
    "fp16": "--fp16",
    "fp32": "",
    "tf32": f"--tf32 {NO_DROPOUT}",
}


@pytest.mark.parametrize("name", SETTINGS)
def test_without_ep_a_step_syncs_once(name):
    logs = run("pretrain", *rig(MIXTURE, SETTINGS[name]))
    assert_sound(logs)
    for log in logs:
        assert_steady(log)
        assert unchecked(log) == []
        sorts = [call for call in log.step(4).of("triton") if call.name == "_sort_by_expert"]
        assert {bool(call.graph) for call in sorts} == {name != "no graphs"}


@pytest.mark.parametrize("sm", [75, 80, 86, 90, 100, 120])
def test_no_card_syncs_and_torchs_product_runs_only_where_it_is_one_kernel(sm):
    precision = "--fp16" if sm < 80 else "--bf16"
    logs = run("pretrain", *rig(MIXTURE, LLAMA, NO_DROPOUT, precision), sm=sm)
    assert_sound(logs)
    assert_steady(logs[0])
    names = {call.operator or call.name for call in logs[0].step(4).launches}
    assert ("aten::_grouped_mm" in names) == (sm in (90, 100)) != ("_grouped_multiply" in names)


def test_a_replay_does_the_work_of_an_eager_pass():
    on_ranks(later_micro_batch, MIXTURE, DEEPSEEK, "--train-iters 8")


@pytest.mark.parametrize(
    ("routing", "flags"),
    [
        ("random", DEEPSEEK),
        ("random", "--fp16 --zero-stage 2 --deterministic-mode"),
        ("first", DEEPSEEK),
        ("first", "--bf16 --num-experts 2 --zero-stage 3"),
    ],
    ids=["random", "random, fp16", "an idle rank", "an idle rank with one expert"],
)
def test_under_ep_each_layers_forward_syncs_once_and_nothing_compiles(routing, flags):
    logs = run("pretrain", *rig(MIXTURE, EP2, flags), routing=routing)
    assert_sound(logs)
    for log in logs:
        assert unchecked(log) == []
        assert len(log.step(4).syncs) == 1 + LAYERS * MICRO_BATCHES
        assert not any(log.step(number).of("load", "create") for number in (2, 3, 4))
    sizes = {call.arguments["count"] for call in logs[0].step(4).of("nccl") if call.name == "send"}
    assert routing == "first" or len(sizes) > 4


def test_ep_with_tp_and_a_pipeline_neither_races_nor_deadlocks():
    ranks = f"{layout(tp=2, pp=2)} --expert-model-parallel-size 2 --expert-tensor-parallel-size 1"
    flags = MIXTURE, DEEPSEEK, ranks, "--sequence-parallel --pipeline-schedule zb-h1"
    assert_sound(run("pretrain", *rig(*flags), routing="random"))


def test_without_a_compiler_a_mixture_still_trains(tmp_path):
    flags = rig(MIXTURE, "--bf16 --log-interval 1")
    done = megatron("pretrain", *flags, CC=str(tmp_path / "cc"), TRITON_CACHE_DIR=str(tmp_path))
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("consumed samples") == 4


def test_verify_replays_routes_inside_the_graphs():
    logs = run("verify", *rig("--bf16 --steps 2 --num-experts 4 --moe-aux-loss-coeff 0.1"))
    assert_sound(logs)
    assert logs[0].of("capture")
