"""Post-training of a mixture of experts, with balancing losses and the expert bias on."""

import functools

import pytest
import torch

from megatron import UserError
from megatron.cli import main
from tests.harness import assert_same_run, assert_same_tensors, joined, layout, record_trainer
from tests.hf.models import load, saved
from tests.hf.test_families import assert_logits_are, logits, logits_of
from tests.posttrain.rig import export, on_ranks, request_for, reward_model, run, scratch
from tests.posttrain.test_padding import TALKS, batch_of

slow = functools.partial(pytest.param, marks=pytest.mark.slow)

BALANCED = """
    --moe-router-load-balancing-type aux_loss global_aux_loss --moe-aux-loss-coeff 0.3 0.2
    --moe-aux-loss-samples 2 --moe-z-loss-coeff 0.1 --moe-router-bias-update-rate 0.05
    --train-iters 2 --global-batch-size 4 --split 80,20,0
"""
LORA = "--lora-rank 4 --lora-alpha 8 --lora-lr 2e-2"
EP, ETP1 = "--expert-model-parallel-size 2", "--expert-tensor-parallel-size 1"
LAYOUTS = {
    "EP2": f"{layout(dp=2)} {EP} --zero-stage 3",
    "TP2 ETP1": f"{layout(tp=2)} {ETP1} {EP}",
    "PP2 EP2": f"{layout(1, 2, 2)} {EP} --pipeline-schedule zb-h1",
    "TP2 split": f"{layout(tp=2)} --sequence-parallel --recompute-activations",
    "EDP2": f"{layout(dp=4)} {EP} --zero-stage 3",
}


@functools.cache
def mixed_reward_model():
    folder = scratch()
    run("reward", f"--pretrained-checkpoint {saved('deepseek_v3')} {BALANCED} --save {folder}")
    return folder


def with_biases(trainer):
    """The run, and each model's expert biases before and after it."""

    def biases():
        shards = [each.saved_buffers() for each in trainer.algorithm.engines]
        named = ((n, shard) for n, each in enumerate(shards) for _, shard in each)
        return {(n, s.name): s.values.tolist() for n, s in named if "expert_bias" in s.name}

    return biases(), record_trainer(trainer), biases()


def balanced(step, *flags):
    models = f"--pretrained-checkpoint {saved('deepseek_v3')}"
    if step == "ppo":
        models += f" --reward-checkpoint {mixed_reward_model()} --max-answer-seq-len 5"
    before, runs, after = zip(*on_ranks(with_biases, step, models, BALANCED, *flags), strict=True)
    before, after = ({k: v for each in ranks for k, v in each.items()} for ranks in (before, after))
    return joined(runs), {key: each for key, each in after.items() if each != before[key]}


balanced_once = functools.cache(balanced)


@pytest.mark.parametrize(
    ("step", "ranks"),
    [
        ("sft", "EP2"),
        *(slow(step, "EP2") for step in ("reward", "dpo", "ppo")),
        *(slow(s, r) for s in ("sft", "reward", "dpo", "ppo") for r in ("TP2 ETP1", "PP2 EP2")),
        slow("dpo", "TP2 split"),
        slow("ppo", "EDP2"),
    ],
)
def test_any_layout_matches_one_process(step, ranks):
    batch = ["--global-batch-size 8"] * (ranks == "EDP2")
    found, moved = balanced(step, *batch, LAYOUTS[ranks])
    expected, biases = balanced_once(step, *batch)
    assert_same_tensors(found.first_gradients, expected.first_gradients, rtol=1e-4, atol=1e-5)
    assert found.losses == pytest.approx(expected.losses, rel=1e-4, abs=1e-5)
    assert found.norms == pytest.approx(expected.norms, rel=1e-3)
    records = (each.iterations + each.evaluations for each in (found, expected))
    for ours, its in zip(*records, strict=True):
        untimed = {"generation_seconds": 0}
        assert ours.metrics | untimed == pytest.approx(its.metrics | untimed, rel=1e-3, abs=1e-4)
    assert found.iterations[0].metrics["load_balancing_loss"] > 0
    # Only the models that train move their bias: the first, and PPO's critic.
    assert moved == biases and {n for n, _ in moved} == ({0, 1} if step == "ppo" else {0})


@pytest.mark.parametrize("step", [slow("sft"), slow("reward"), slow("dpo"), slow("ppo")])
def test_resuming_is_exact(step, tmp_path):
    whole, biases = balanced(step, LAYOUTS["EP2"])
    stops = f"--save {tmp_path} --load {tmp_path} --exit-interval 1"
    (first, _), (second, moved) = (balanced(step, LAYOUTS["EP2"], stops) for _ in "ab")
    assert first.losses + second.losses == whole.losses and moved == biases
    assert_same_tensors(second.final, whole.final, rtol=0, atol=0)


def gradients_however_padded(trainer):
    engine, found = trainer.engine, []
    alone = [batch_of([talk], "right", 0) for talk in TALKS]
    for batches in alone, [batch_of(TALKS, "right", 0)], [batch_of(TALKS, "left", 9)]:
        engine.compute_gradients(batches)
        gradients = {each.name: each.values.clone() for each in engine.state.gradient_shards()}
        found.append((gradients, engine.metrics.take_means()))
    return found


def test_padding_and_neighbours_change_no_gradient_and_no_load():
    flags = f"--pretrained-checkpoint {saved('deepseek_v3')} {BALANCED} --moe-aux-loss-samples 1"
    (gradients, metrics), *others = on_ranks(gradients_however_padded, "sft", flags)[0]
    for each in others:
        assert_same_tensors(each[0], gradients, rtol=1e-4, atol=1e-5)
        assert each[1] == pytest.approx(metrics, rel=1e-5)


@pytest.mark.slow
def test_two_balanced_samples_are_one_pairs_answers():
    found, _ = balanced("reward", "--micro-batch-size 1")
    assert_same_run(found, balanced_once("reward")[0])


@pytest.mark.slow
@pytest.mark.parametrize("mixture", ["actor", "reward model"])
def test_a_dense_model_shares_a_job_with_a_mixture(mixture):
    actor, scorer = saved("mixtral"), reward_model()
    if mixture != "actor":
        actor, scorer = saved("gpt2"), mixed_reward_model()
    flags = f"--pretrained-checkpoint {actor} --reward-checkpoint {scorer} --train-iters 2"
    found, expected = run("ppo", flags, LAYOUTS["EP2"]), run("ppo", flags)
    assert found.losses == pytest.approx(expected.losses, rel=1e-4, abs=1e-5)
    notices = " ".join(request_for("ppo", flags, LAYOUTS["EP2"]).notices)
    assert "no effect" not in notices and ("actor is dense" in notices) == (mixture != "actor")


def test_the_critic_does_not_inherit_the_reward_models_balancing():
    def balancing(trainer):
        model = trainer.algorithm.critic.spec.config.model
        return model.balancing, model.moe_z_loss_coeff, model.moe_router_bias_update_rate

    flags = f"--reward-checkpoint {mixed_reward_model()}"
    assert on_ranks(balancing, "ppo", flags) == [({}, None, 0)]


def test_ppo_refuses_jitter():
    flags = f"--pretrained-checkpoint {saved('mixtral')} --reward-checkpoint {saved('gpt2')}"
    with pytest.raises(UserError, match="with --moe-input-jitter-eps, an answer's probability"):
        request_for("ppo", flags, "--moe-input-jitter-eps 0.1")


def test_lora_freezes_experts_routers_and_their_bias_and_says_so():
    found, moved = balanced("sft", LORA)
    trained = found.final["exp_avg"]
    assert not moved and not any(".experts." in name or ".router." in name for name in trained)
    assert {"blocks.1.mlp.shared.up.lora_a", "embedding.words"} <= trained.keys()
    notices = request_for("sft", f"--pretrained-checkpoint {saved('mixtral')}", LORA).notices
    assert sum("--lora-targets blocks experts" in each for each in notices) == 1
    with pytest.raises(UserError, match=r"mlp matches no linear layer.*--lora-targets experts"):
        run("sft", f"--pretrained-checkpoint {saved('mixtral')} {LORA} --lora-targets mlp")


def logits_after_training(trainer):
    trainer.run()
    return logits_of(trainer.engine)[0]


def test_the_experts_adapters_are_merged_at_export(tmp_path):
    flags = f"--pretrained-checkpoint {saved('mixtral')} {LORA} --lora-targets experts"
    flags += f" --only-optimize-lora --save {tmp_path}/ours"
    unmerged = torch.tensor(on_ranks(logits_after_training, "sft", flags)[0])
    assert_logits_are(load(export(tmp_path / "ours", tmp_path / "theirs")), unmerged)
    assert torch.dist(logits(saved("mixtral")), unmerged) > 1
    with pytest.raises(SystemExit, match="adapters of experts cannot be written for PEFT"):
        main(["convert", "--load", f"{tmp_path}/ours", "--to-peft", f"{tmp_path}/adapter"])


@pytest.mark.slow
@pytest.mark.parametrize("ranks", ["TP2 split", "PP2 EP2"])
def test_the_experts_adapters_train_alike_on_any_layout(ranks):
    flags = f"{LORA} --lora-targets blocks experts --train-iters 3"
    expected, _ = balanced_once("sft", flags)
    assert_same_run(balanced("sft", flags, LAYOUTS[ranks])[0], expected)
    assert expected.final["exp_avg"]["blocks.1.mlp.experts.down.lora_a"].any()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe", "qwen3_moe", "deepseek_v3"])
def test_peft_loads_the_default_adapters(family, tmp_path):
    peft = pytest.importorskip("peft")
    flags = f"--pretrained-checkpoint {saved(family)} {LORA} --save {tmp_path}/ours"
    ours = torch.tensor(on_ranks(logits_after_training, "sft", flags)[0])
    main(["convert", "--load", f"{tmp_path}/ours", "--to-peft", f"{tmp_path}/adapter"])
    assert_logits_are(
        peft.PeftModel.from_pretrained(load(saved(family)), tmp_path / "adapter"), ours
    )
