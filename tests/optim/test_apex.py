"""Apex is CUDA-only, so a stand-in with its interface takes its place."""

import sys
from types import SimpleNamespace

import pytest
import torch

from megatron import UserError
from megatron.config.optimizer import OptimizerConfig
from megatron.optim.rules import AdamW, ApexAdamW, UpdateStep
from tests.harness import train


class FusedAdam(torch.optim.Optimizer):
    """As in Apex, the moments are kept by parameter and the step by group."""

    def __init__(self, params, lr, betas, eps, weight_decay, adam_w_mode):
        assert adam_w_mode
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "decay": weight_decay})

    def step(self):
        for group in self.param_groups:
            group["step"] = step = group.get("step", 0) + 1
            beta1, beta2 = group["betas"]
            for weight in group["params"]:
                mean, square = self.state[weight]["exp_avg"], self.state[weight]["exp_avg_sq"]
                mean.lerp_(weight.grad, 1 - beta1)
                square.lerp_(weight.grad**2, 1 - beta2)
                move = (
                    mean / (1 - beta1**step) / ((square / (1 - beta2**step)).sqrt() + group["eps"])
                )
                weight -= group["lr"] * (move + group["decay"] * weight)


@pytest.fixture
def apex(monkeypatch):
    monkeypatch.setitem(sys.modules, "apex.optimizers", SimpleNamespace(FusedAdam=FusedAdam))
    monkeypatch.setitem(sys.modules, "amp_C", SimpleNamespace())


def test_apex_updates_our_state_as_our_kernel_does(apex):
    def state_after(rule):
        torch.manual_seed(0)
        master, moments = torch.randn(64), [torch.zeros(64), torch.zeros(64)]
        rounded = torch.empty(64, dtype=torch.bfloat16)
        for number in 1, 2, 3:
            step = UpdateStep(number, 0.1, 0.1, grad_factor=0.5)
            rule.apply(master, torch.randn(64), moments, rounded, step)
        return master, moments, rounded

    config = OptimizerConfig(adam_beta2=0.95)
    torch.testing.assert_close(state_after(ApexAdamW(config)), state_after(AdamW(config)))


def test_without_apex_the_message_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "apex.optimizers", None)
    with pytest.raises(UserError, match=r"github\.com/NVIDIA/apex"):
        train("--train-iters 1 --optimizer-backend apex")


def test_apex_on_a_cpu_is_refused(apex):
    with pytest.raises(UserError, match="only on GPUs"):
        train("--train-iters 1 --optimizer-backend apex")
