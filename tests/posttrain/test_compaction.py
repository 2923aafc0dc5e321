"""Computing a group's prompt once, and no padding, changes nothing that a round learns or logs."""

from unittest import mock

import pytest

from megatron.model.gpt import Embedding
from megatron.posttrain import rollout
from tests.harness import assert_same_tensors
from tests.posttrain import rig
from tests.posttrain.groups import flags, terse_model
from tests.posttrain.test_experts import BALANCED, slow

ROUND = "--train-iters 1 --global-batch-size 8 --micro-batch-size 4"
BY_BATCH = """--moe-router-load-balancing-type global_aux_loss --moe-aux-loss-coeff 0.2
    --moe-z-loss-coeff 0.1"""
GROUPS = "--num-generations 4 --beta 0.3"


def run_and_tokens(step, family, own):
    """The run, and how many positions the actor has trained on."""
    forward, counts = Embedding.forward, []

    def counting(self, tokens, batch):
        counts.append(tokens.numel() * self.training)
        return forward(self, tokens, batch)

    with mock.patch.object(Embedding, "forward", counting):
        found = rig.run(step, flags(f"--pretrained-checkpoint {terse_model(family)}", own, ROUND))
    return found, sum(counts)


@pytest.mark.parametrize(
    ("step", "family", "own"),
    [
        ("grpo", "gpt2", f"{GROUPS} --checkpoint-activations"),
        ("grpo", "deepseek_v3", f"{GROUPS} {BY_BATCH}"),
        slow("grpo", "gemma2", f"{GROUPS} --recompute-activations"),
        slow("grpo", "bloom", f"{GROUPS} --lora-rank 4"),
        ("ppo", "llama", ""),
    ],
)
def test_a_round_equals_one_on_whole_rows(step, family, own, monkeypatch):
    found, tokens = run_and_tokens(step, family, own)
    monkeypatch.setattr(rollout, "_MOST_KEPT", 0)
    expected, padded_tokens = run_and_tokens(step, family, own)
    assert 0 < tokens < padded_tokens
    assert_same_tensors(found.first_gradients, expected.first_gradients, rtol=1e-3, atol=1e-5)
    assert found.losses == pytest.approx(expected.losses, rel=1e-4, abs=1e-6)
    ours, theirs = found.iterations[0].metrics, expected.iterations[0].metrics
    same = theirs | {"generation_seconds": ours["generation_seconds"]}
    assert ours == pytest.approx(same, rel=1e-4, abs=1e-5)


@pytest.mark.parametrize(
    ("family", "own"), [("llama", "--fp8-format e4m3"), ("deepseek_v3", BALANCED)], ids=range(2)
)
def test_a_model_whose_maths_would_change_gets_whole_rows(family, own, monkeypatch):
    found, tokens = run_and_tokens("grpo", family, f"--num-generations 4 {own}")
    monkeypatch.setattr(rollout, "_MOST_KEPT", 0)
    expected, padded_tokens = run_and_tokens("grpo", family, f"--num-generations 4 {own}")
    assert (tokens, found.norms) == (padded_tokens, expected.norms)
