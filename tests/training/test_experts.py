"""A mixture of experts equals plain PyTorch, in one process and on any layout."""

import pytest
import torch

from megatron.kernels.philox import Dropout, hidden_jitter
from tests.harness import LLAMA, assert_same_run, train, train_once
from tests.plain_experts import PlainExperts
from tests.training.test_against_pytorch import ARCHITECTURES, BASE, check_against_pytorch

EIGHT = "--num-experts 8"
DEEPSEEK = """
    --moe-router-score-function sigmoid --moe-router-topk 4 --moe-router-num-groups 4
    --moe-router-group-topk 2 --moe-router-topk-scaling-factor 2.5 --moe-layer-freq [0]+[1]*3
    --moe-router-enable-expert-bias --moe-router-bias-update-rate 0.05 --moe-ffn-hidden-size 8
    --moe-shared-expert-intermediate-size 12
    --moe-router-load-balancing-type seq_aux_loss global_aux_loss --moe-aux-loss-coeff 0.3 0.2
"""
ROUTINGS = {
    "mixtral": (f"{LLAMA} --moe-aux-loss-coeff 0.3", {"balancing": {1: 0.3}}),
    "qwen": (
        "--moe-router-pre-softmax --moe-shared-expert-intermediate-size 12 --moe-layer-freq 2 "
        "--moe-shared-expert-gate --moe-aux-loss-coeff 0.3 --moe-aux-loss-samples 2 "
        "--moe-z-loss-coeff 0.1 --eod-mask-loss --moe-ffn-hidden-size 16",
        {"pre_softmax": True, "balancing": {2: 0.3}, "z_loss": 0.1},
    ),
    "deepseek": (
        f"{LLAMA} {DEEPSEEK}",
        {"score": "sigmoid", "top": 4, "groups": (4, 2), "scale": 2.5, "bias_rate": 0.05}
        | {"balancing": {1: 0.3, "global": 0.2}},
    ),
    "one choice": (
        "--moe-router-score-function sqrtsoftplus --moe-router-topk 1 --moe-ffn-hidden-size 16",
        {"score": "sqrtsoftplus", "top": 1},
    ),
}
LOG_NAMES = {
    "mixtral": {"load_balancing_loss": 1},
    "qwen": {"load_balancing_loss": 2, "z_loss": "z"},
    "deepseek": {"seq_load_balancing_loss": 1, "global_load_balancing_loss": "global"},
}


@pytest.mark.parametrize("name", ROUTINGS)
def test_one_process_equals_plain_pytorch(name):
    flags, routing = ROUTINGS[name]
    plain = ARCHITECTURES["llama"][1] if LLAMA in flags else {"mask_eod": "eod" in flags}
    experts = PlainExperts(**routing)
    run, _ = check_against_pytorch(f"{BASE} {EIGHT} {flags}", experts=experts, **plain)
    for step, losses, loads in zip(run.iterations, experts.logged, experts.loads, strict=True):
        expected = {ours: losses[kind] for ours, kind in LOG_NAMES.get(name, {}).items()}
        expected["max_expert_load"] = (loads / loads.mean(1, keepdim=True)).max().item()
        expected["idle_experts"] = (loads == 0).sum().item()
        assert step.metrics == pytest.approx(expected, rel=1e-5)


def test_jitter_is_uniform_within_its_bounds_and_only_in_training():
    factors = hidden_jitter(Dropout(0.25, key=1, first_sample=0), torch.empty(4, 50, 50))
    assert factors.flatten().sort().values == pytest.approx(
        torch.linspace(0.75, 1.25, 10_000), abs=0.01
    )
    flags = EIGHT, "--train-iters 1 --eval-iters 1 --lr 0 --init-method-std 0.2"
    plain, jittered = train(*flags), train(*flags, "--moe-input-jitter-eps 0.25")
    assert plain.losses != jittered.losses
    assert plain.evaluations[-1].loss == jittered.evaluations[-1].loss


TP2, EP2 = "--tensor-model-parallel-size 2", "--expert-model-parallel-size 2"
ETP1 = "--expert-tensor-parallel-size 1"
LAYOUTS = [
    ("qwen", f"--nproc 4 {TP2} {EP2} --sequence-parallel --zero-stage 3"),
    ("deepseek", f"--nproc 2 {EP2} --context-parallel-size 2"),
    ("qwen", f"--nproc 2 {TP2} --recompute-granularity selective"),
    ("deepseek", f"--nproc 2 {TP2} {ETP1} {EP2} --micro-batch-size 1"),
    ("deepseek", f"--nproc 4 {EP2} --pipeline-model-parallel-size 2 --pipeline-schedule zb-v"),
    pytest.param(
        "qwen", f"--nproc 2 {TP2} {ETP1} --sequence-parallel --zero-stage 2", marks=pytest.mark.slow
    ),
    pytest.param(
        "mixtral",
        "--nproc 8 --expert-model-parallel-size 8 --micro-batch-size 1 --checkpoint-activations",
        marks=pytest.mark.slow,
    ),
    pytest.param(
        "one choice",
        f"--nproc 8 --tensor-model-parallel-size 4 --expert-tensor-parallel-size 2 {EP2}",
        marks=pytest.mark.slow,
    ),
]


@pytest.mark.parametrize(("name", "ranks"), LAYOUTS, ids=range(len(LAYOUTS)))
def test_every_layout_equals_one_process(name, ranks):
    flags = f"--train-iters 3 --init-method-std 0.2 --eval-iters 1 {ROUTINGS[name][0]}"
    flags += " --moe-input-jitter-eps 0.1"
    ours, expected = train(EIGHT, flags, ranks), train_once(EIGHT, flags)
    assert_same_run(ours, expected)
    for step, its in zip(ours.iterations, expected.iterations, strict=True):
        assert step.metrics == pytest.approx(its.metrics, rel=1e-4)
