"""`megatron plan` for post-training, from a config.json alone. The null GPU checks its peaks."""

import json
import re

import pytest

from megatron import UserError
from megatron.config.flags.plan_commands import planned_steps
from megatron.config.posttrain import KINDS, RlConfig
from megatron.planner.advice import check_fits, memory_advice
from megatron.planner.cards import GIB
from megatron.planner.wording import size
from megatron.posttrain.planning import plan_step

OPT = {"model_type": "opt", "vocab_size": 50272, "max_position_embeddings": 2048}
NEOX = {"model_type": "gpt_neox", "vocab_size": 50432, "max_position_embeddings": 2048}
WIDTH, BLOCKS = 2048, 24


def sizes(width, blocks, heads):
    mlp = {"ffn_dim": 4 * width, "intermediate_size": 4 * width}
    return mlp | {"hidden_size": width, "num_hidden_layers": blocks, "num_attention_heads": heads}


CONFIGS = {
    "opt_13b": OPT | sizes(5120, 40, 40),
    "opt_1b": OPT | sizes(WIDTH, BLOCKS, 32),
    "opt_350m": OPT
    | sizes(1024, 24, 16)
    | {"word_embed_proj_dim": 512, "do_layer_norm_before": False},
    "three_blocks": OPT | sizes(1536, 3, 3),
    "neox_3b": NEOX | sizes(2560, 32, 32),
}
RUN = "--fp16 --seq-length 512 --micro-batch-size 4"
PPO = f"ppo {RUN} --pretrained-checkpoint opt_1b --reward-checkpoint opt_350m"


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, config in CONFIGS.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config))


def by_name(entries):
    return {each["name"]: each for each in entries}


def assert_remedies_fit(plan, flags):
    facts = plan(flags, "--json")
    assert not facts["fits"]
    for each in facts["remedies"]:
        mended = plan(flags, each["flags"], f"--world-size {each['world_size']}", "--json")
        assert mended["fits"] and mended["device_peak_bytes"] == each["device_peak_bytes"]
    return facts["remedies"]


def test_opt_13b_fits_two_24_gb_cards_only_with_lora(plan):
    flags = f"sft {RUN} --pretrained-checkpoint opt_13b --gpu rtx-3090 --world-size 2"
    whole, adapted, *_ = assert_remedies_fit(plan, flags)
    assert whole["world_size"] > 2 and "--lora-rank" not in whole["flags"]
    assert adapted["world_size"] == 2 and "--lora-rank" in adapted["flags"]
    text = plan(flags)
    assert "does not fit" in text and f"\n  {adapted['flags']}\n" in text


def test_a_3b_model_fits_a_16_gb_card_with_offload(plan):
    flags = f"sft {RUN} --pretrained-checkpoint neox_3b --gpu t4"
    whole, *_ = assert_remedies_fit(plan, flags)
    assert whole["world_size"] == 1 and "--optimizer-cpu-offload" in whole["flags"]
    assert whole["node_offloaded_bytes"] == 12 * plan(flags, "--json")["parameters"]


def test_the_remedies_of_ppo_fit(plan):
    remedies = assert_remedies_fit(plan, f"{PPO} --gpu-memory 9 --lora-rank 8 --only-optimize-lora")
    assert "--offload-reference-model" in remedies[0]["flags"]


@pytest.mark.parametrize(
    ("job", "ranks", "flag"),
    [
        ("neox_3b --gpu t4", 1, "--per-device-generation-batch-size 4"),
        ("opt_13b --gpu rtx-3090 --world-size 2", 2, "--lora-targets attention"),
    ],
)
def test_grpo_is_fitted_to_the_cards_at_hand(plan, job, ranks, flag):
    flags = f"grpo {RUN} --reward-function rewards.py:correct --pretrained-checkpoint {job}"
    found = assert_remedies_fit(plan, flags)
    assert any(each["world_size"] == ranks and flag in each["flags"] for each in found)


def test_a_remedy_draws_no_fewer_rows_at_once_than_it_must(plan):
    flags = f"grpo {RUN} --reward-function rewards.py:correct --pretrained-checkpoint opt_13b"
    found = plan(flags, "--gpu a100-80gb --gpu-memory 34", "--json")["remedies"]
    assert "--only-optimize-lora --per-device-generation-batch-size 16" in found[-1]["flags"]


def test_only_adapters_have_gradients_and_state(plan):
    flags = f"sft {RUN} --pretrained-checkpoint opt_1b --lora-rank 8 --only-optimize-lora"
    (model,) = plan(flags, "--json")["models"]
    adapters = BLOCKS * 8 * WIDTH * ((1 + 3) + (1 + 1) + (1 + 4) + (4 + 1))
    assert model["trained_parameters"] == adapters
    assert (model["gradients_bytes"], model["optimizer_bytes"]) == (2 * adapters, 12 * adapters)


def test_an_offloaded_reference_is_on_the_card_only_while_it_scores(plan):
    resident, offloaded = (plan(PPO, more, "--json") for more in ("", "--offload-reference-model"))
    assert [*by_name(resident["models"])] == ["actor", "critic", "reference", "scorer"]
    weights = 2 * resident["parameters"]
    assert offloaded["node_offloaded_bytes"] == weights
    saved = {
        before["name"]: before["peak_bytes"] - after["peak_bytes"]
        for before, after in zip(resident["phases"], offloaded["phases"], strict=True)
    }
    assert saved.pop("scoring") == 0 and {*saved.values()} == {weights}
    assert offloaded["estimated_step_seconds"] > resident["estimated_step_seconds"]


@pytest.mark.parametrize("split", ["tensor", "pipeline"])
def test_the_cache_holds_the_keys_and_values_of_the_rows_in_flight(plan, split):
    flags = f"{PPO} --global-batch-size 256 --per-device-generation-batch-size 64"
    facts = plan(flags, f"--{split}-model-parallel-size 2", "--json")
    cache = by_name(facts["phases"])["rollouts"]["activations_bytes"]
    assert 1 <= cache / (64 * 512 * BLOCKS * 2 * WIDTH * 2 / 2) < 1.12


def test_a_search_keeps_to_layouts_that_the_critic_can_have(plan):
    flags = f"{PPO} --reward-checkpoint three_blocks --world-size 4 --global-batch-size 4"
    layouts = plan(flags, "--search", "--json")["layouts"]
    assert {each["tensor_parallel_size"] for each in layouts} == {1}
    assert plan(flags, layouts[0]["flags"], "--json")["phases"] == layouts[0]["phases"]


@pytest.mark.parametrize("command", KINDS)
def test_every_command_has_a_plan_and_a_length_if_the_flags_tell_it(plan, command):
    flags = f"{command} {RUN} --pretrained-checkpoint opt_350m --data-path absent.jsonl"
    flags += " --reward-checkpoint opt_350m" * issubclass(KINDS[command], RlConfig)
    assert "to train" not in plan(flags, "--epochs 2")
    assert re.search(r"; 7 iterations.*: fits.* to train", plan(flags, "--train-iters 7"), re.S)


def test_a_reward_model_may_have_fewer_embeddings_than_an_actor_without_a_tokenizer(plan):
    flags = f"ppo {RUN} --pretrained-checkpoint neox_3b --reward-checkpoint opt_350m"
    alone = plan(f"sft {RUN} --pretrained-checkpoint neox_3b", "--json")
    assert plan(flags, "--json")["parameters"] == alone["parameters"]
    with pytest.raises(SystemExit, match="another tokenizer"):
        plan(flags, f"--vocab-size {NEOX['vocab_size']}")


def test_rlhf_has_the_plans_of_its_steps(plan):
    common = f"{RUN} --pretrained-checkpoint opt_1b"
    steps = plan("rlhf", common, "--reward-flags '--pretrained-checkpoint opt_350m'", "--json")
    assert steps["sft"] == plan("sft", common, "--json")
    assert steps["ppo"] == plan(PPO, "--json")


def test_a_run_is_advised_by_the_figures_of_its_plan(plan):
    flags = f"{PPO} --world-size 4 --zero-stage 0 --gpu-memory 16"
    command, *words = flags.split()
    ((kind, given),) = planned_steps(command, words).items()
    work, peak = plan_step(kind, given).work, plan(flags, "--json")["device_peak_bytes"]
    assert peak > 16 * GIB and f"estimated at {size(peak)}" in memory_advice(work)
    with pytest.raises(UserError) as refusal:
        check_fits(work)
    needed, pasted = re.search(r"about (.*?): `(.*?)`", str(refusal.value)).groups()
    assert size(plan(flags, pasted, "--json")["device_peak_bytes"]) == needed
