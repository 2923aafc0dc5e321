"""Each known failure of PPO, ruled out."""

import json
import os
import re
import statistics
import subprocess
from collections import defaultdict

import pytest
import torch
from safetensors.torch import load_file

from megatron import UserError
from megatron.cli import main
from megatron.config.commands import SamplesConfig
from megatron.config.flags.model_commands import model_parser
from megatron.config.flags.parser import parse_flags
from megatron.config.flags.posttrain_commands import posttrain_parser, rlhf_steps
from megatron.config.inference import ConvertConfig, GenerateConfig
from megatron.inference import generation
from megatron.posttrain import heads, rollout
from megatron.training.loop import Trainer
from tests import harness
from tests.data.helpers import write_gpt2
from tests.harness import assert_same_tensors, layout
from tests.hf.models import load, random_model, saved
from tests.posttrain.rig import (
    EOD,
    KINDS,
    classifier,
    command,
    documents,
    export,
    first_batches,
    on_ranks,
    reward_model,
    run,
    run_once,
    words,
    write_jsonl,
)
from tests.posttrain.test_supervised import LORA, alone, assert_follows, values_alone


def metrics(found, name):
    return [each.metrics[name] for each in found.iterations]


def answers(trainer):
    job = trainer.algorithm.job
    (batches,) = rollout.roll_out(trainer.engine, first_batches(trainer), job.config, job.tokenizer)
    return list(documents(batches))


def test_the_first_update_against_transformers(tmp_path):
    text = write_jsonl(tmp_path / "text.jsonl", [{"text": words(range(15))}])
    actor, found = random_model("gpt2"), on_ranks(answers, "ppo")[0]
    critic = classifier(reward_model())
    actor_terms, critic_terms = [], []
    for ids, targets in found:
        values = values_alone(critic, ids)
        scores = actor(torch.tensor([ids])).logits[0].log_softmax(-1)
        advantage, reward, following = 0, values[-1].clamp(-5, 5).item(), 0
        for t in (t for t in reversed(range(len(ids) - 1)) if targets[t + 1]):
            advantage = reward + following - values[t].item() + 0.95 * advantage
            reward, following, now = 0, values[t].item(), scores[t, ids[t + 1]]
            actor_terms.append(-advantage * (now - now.detach()).exp())
            critic_terms.append(advantage**2 / 2)
    mixed = -alone(actor, [*range(15), EOD], [False] + [True] * 15) / 15
    ours = run("ppo", f"--unsup-data-path {text} --unsup-coef 0.5")
    assert_follows(ours, actor, torch.stack(actor_terms).mean() + 0.5 * mixed)
    assert metrics(ours, "critic_loss")[0] == pytest.approx(statistics.fmean(critic_terms), 1e-4)


def answers_and_values(trainer):
    job = trainer.algorithm.job
    (batches,) = rollout.roll_out(trainer.engine, first_batches(trainer), job.config, job.tokenizer)
    values = [
        row for each in trainer.algorithm.critic.outputs(batches, heads.values) for row in each
    ]
    return list(documents(batches)), [row.tolist() for row in values]


def test_a_later_update_pays_for_leaving_the_reference_and_asks_the_frozen_scorer(tmp_path):
    flags = "--kl-coef 0.7 --gamma 0.9 --gae-lambda 0.8 --clip-reward 1"
    run("ppo", flags, f"--save {tmp_path}/ours --exit-interval 2")
    flags += f" --load {tmp_path}/ours"
    actor = load(export(tmp_path / "ours", tmp_path / "theirs"))
    reference, scorer = random_model("gpt2"), classifier(reward_model())
    terms, scores, kls = [], [], []
    for (ids, targets), values in zip(*on_ranks(answers_and_values, "ppo", flags)[0], strict=True):
        tokens = torch.tensor([ids])
        ours, theirs = (model(tokens).logits[0].log_softmax(-1) for model in (actor, reference))
        scores.append(scorer(tokens).logits.item())
        advantage, reward, following = 0, max(-1, min(1, scores[-1])), 0
        for t in (t for t in reversed(range(len(ids) - 1)) if targets[t + 1]):
            now = ours[t, ids[t + 1]]
            kls.append((now - theirs[t, ids[t + 1]]).item())
            advantage = reward - 0.7 * kls[-1] + 0.9 * following - values[t] + 0.72 * advantage
            reward, following = 0, values[t]
            terms.append(-advantage * (now - now.detach()).exp())
    assert max(map(abs, scores)) > 1 and max(map(abs, kls)) > 0.1
    found = run("ppo", flags)
    assert_follows(found, actor, torch.stack(terms).mean())
    assert metrics(found, "reward") == pytest.approx([statistics.fmean(scores)], abs=1e-5)
    assert metrics(found, "kl") == pytest.approx([sum(kls) / 8], abs=1e-5)


@pytest.mark.parametrize(
    ("flags", "spread"),
    [
        ("", f"{layout(2, 1, 2)} --zero-stage 2 --per-device-generation-batch-size 3"),
        (LORA, f"{layout(2, 1, 1)} --offload-reference-model"),
        ("--generation-batches 2 --ppo-epochs 2", f"{layout(1, 2, 2)} --micro-batch-size 1"),
        ("", f"{layout(dp=2)} --zero-stage 0"),
        ("--optimizer muon", f"{layout(tp=2)}"),
    ],
    ids=range(5),
)
def test_any_layout_matches_one_process(flags, spread):
    found, expected = run("ppo", flags, spread), run_once("ppo", flags)
    assert found.losses == pytest.approx(expected.losses, rel=1e-4, abs=1e-5)
    assert found.norms == pytest.approx(expected.norms, rel=1e-3)
    for name in "reward", "kl", "answer_length", "critic_loss":
        assert metrics(found, name) == pytest.approx(metrics(expected, name), rel=1e-3, abs=1e-4)
    if "epochs" not in flags:
        assert_same_tensors(found.first_gradients, expected.first_gradients, rtol=1e-4)
        # The model's dropout is 0.1, and the prompts were padded on the left.
        assert (metrics(found, "ratio"), metrics(found, "kl")[0]) == ([1, 1, 1], 0)


def test_zero_3_with_lora_equals_the_unsharded_run_through_12_rounds(tmp_path):
    random_model("gpt2", num_hidden_layers=2).save_pretrained(tmp_path / "base")
    models = f"--pretrained-checkpoint {tmp_path}/base"
    run("reward", models, f"--save {tmp_path}/reward")
    flags = f"{LORA} --lora-lr 1e-3 --lr 1e-4 --train-iters 12 --max-answer-seq-len 3"
    flags += f" --global-batch-size 4 {layout(dp=2)} --offload-reference-model"
    flags += f" {models} --reward-checkpoint {tmp_path}/reward"
    sharded, whole = run("ppo", flags, "--zero-stage 3"), run("ppo", flags, "--zero-stage 0")
    assert metrics(sharded, "reward") == pytest.approx(metrics(whole, "reward"), abs=1e-4)
    assert sharded.losses == pytest.approx(whole.losses, abs=1e-4)
    assert len(set(metrics(whole, "answer_length"))) > 1
    for name, weight in whole.final["weight"].items():
        ours = sharded.final["weight"][name]
        if name.endswith("qkv.bias"):
            # Softmax cancels a key's bias, so its gradient is rounding, which Adam scales up.
            gradient = whole.first_gradients[name].view(4, 3, 8).abs().amax((0, 2))
            assert gradient[1] < 1e-5 * gradient[0::2].min()
            ours, weight = (each.view(4, 3, 8)[:, 0::2] for each in (ours, weight))
        assert_same_tensors(ours, weight, atol=1e-5)


def rollout_with_its_logits(trainer):
    """It has generated before, so whatever it kept from then is stale."""
    trainer.run()
    job, logits, choose = trainer.algorithm.job, defaultdict(list), generation.Generator._choose
    prompts = next(trainer._reader.read(job.corpus.train, [range(8)]))

    def noting(generator, of_rows, rows, prompts):
        for text, of_row in zip(rows, of_rows.tolist(), strict=True):
            logits[prompts[text.index].number].append(of_row)
        return choose(generator, of_rows, rows, prompts)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(generation.Generator, "_choose", noting)
        (batches,) = rollout.roll_out(trainer.engine, prompts, job.config, job.tokenizer)
    return list(documents(batches)), [logits[each.number] for b in batches for each in b.rollouts]


def test_generation_after_an_update_equals_the_plain_forward_pass(tmp_path):
    flags = f"{LORA} --lr 1e-2 {layout(2, 1, 2)} --zero-stage 3 --train-iters 1 --eval-iters 0"
    found, cached = on_ranks(rollout_with_its_logits, "ppo", flags, f"--save {tmp_path}/ours")[-2]
    after, before = load(export(tmp_path / "ours", tmp_path / "theirs")), random_model("gpt2")
    assert len({targets.index(True) for _, targets in found}) > 1  # so the prompts' lengths differ
    for (ids, targets), logits in zip(found, map(torch.tensor, cached), strict=True):
        plain, old = (m(torch.tensor([ids])).logits[0, :-1][targets[1:]] for m in (after, before))
        assert_same_tensors(logits, plain, atol=1e-5)
        assert torch.dist(plain, old) > 1


def ending_early(trainer):
    """The first replica ends every answer at once, and any other at its third token."""
    end, steps = 2 * trainer.engine.world.dp_group.rank, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(generation, "draws", lambda _, places, __: steps.append(places[0][1]))
        patch.setattr(
            generation, "choose", lambda x, *_: torch.full((len(x),), EOD * (steps[-1] == end))
        )
        return answers(trainer), harness.record_trainer(trainer).iterations


def test_answers_stop_at_their_end_token_and_no_rank_waits_for_another():
    of_ranks = on_ranks(ending_early, "ppo", layout(dp=2), "--zero-stage 3")
    for (found, iterations), expected in zip(of_ranks, ([EOD], [0, 0, EOD]), strict=True):
        assert all(ids[targets.index(True) :] == expected for ids, targets in found)
        assert [each.metrics["answer_length"] for each in iterations] == [2, 2, 2]


def test_the_reward_rises_with_reused_rollouts():
    flags = "--train-iters 10 --ppo-epochs 4 --global-batch-size 32 --micro-batch-size 32"
    rewards = metrics(run("ppo", flags, "--max-answer-seq-len 2 --lr 2e-3"), "reward")
    assert statistics.fmean(rewards[-3:]) > rewards[0] + 1


def test_it_resumes_with_its_critic_and_its_average_on_any_layout(tmp_path):
    flags, folder = "--train-iters 4 --enable-ema --ema-decay 0.5", tmp_path / "run"
    first = run("ppo", flags, f"--save {folder} --exit-interval 1")
    whole, name = run("ppo", flags), "blocks.0.mlp.up.weight"
    average = (first.initial["weight"][name] + first.final["weight"][name]) / 2
    for how, expected in ([], first.final["weight"][name]), (["--ema"], average):
        exported = load_file(export(folder, tmp_path / f"hf{len(how)}", *how) / "model.safetensors")
        assert_same_tensors(exported["transformer.h.0.mlp.c_fc.weight"].T, expected)

    rest = run("ppo", flags, f"--load {folder}")
    assert first.losses + rest.losses == whole.losses
    assert_same_tensors(rest.final, whole.final, rtol=0, atol=0)
    spread = run("ppo", flags, f"--load {folder} {layout(2, 1, 2)} --zero-stage 3")
    assert spread.losses == pytest.approx(rest.losses, rel=1e-4, abs=1e-5)


def test_the_actor_may_have_spare_ids_that_the_reward_model_lacks(tmp_path):
    random_model("gpt2", vocab_size=200).save_pretrained(tmp_path)
    flags = f"--pretrained-checkpoint {tmp_path} --vocab-size 101"
    assert max(max(ids) for ids, _ in on_ranks(answers, "ppo", flags)[0]) > 100
    assert metrics(run("ppo", flags), "ratio") == [1, 1, 1]


def test_the_reference_holds_no_storage_between_uses():
    def resident(trainer):
        trainer.run()
        layers = trainer.algorithm.reference.layers
        return sum(w.untyped_storage().size() for layer in layers for w in layer.weights)

    assert (
        on_ranks(resident, "ppo", "--offload-reference-model") == [0] != on_ranks(resident, "ppo")
    )


def test_a_critic_that_stays_nan_ends_the_command_and_spares_the_actor(monkeypatch):
    flags = "--fp16 --train-iters 200 --global-batch-size 2 --max-answer-seq-len 1"
    words, states, run_trainer = command("ppo", flags), [], Trainer.run

    def poisoned(trainer, *reports):
        states.append(harness.copied(trainer.engine.optimizer.counted_shards()))
        trainer.algorithm.critic.layers[-1].module.score.data.fill_(torch.nan)
        try:
            run_trainer(trainer, *reports)
        finally:
            states.append(harness.copied(trainer.engine.optimizer.counted_shards()))

    monkeypatch.setattr(Trainer, "run", poisoned)
    with pytest.raises(SystemExit, match=r"megatron: error: .*not finite for 100 iterations"):
        main(["ppo", *words])
    before, after = map(harness.assemble, states)
    assert_same_tensors(after, before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--hidden-dropout 0.1", "would change without an update"),
        ("--max-prompt-seq-len 10 --max-answer-seq-len 10", "--seq-length 20 is above"),
        (f"{layout(tp=2)} --sequence-parallel", "--sequence-parallel cannot share"),
        ("--inference-tp-size 2", "--inference-tp-size.*--tensor-model-parallel-size"),
        ("--only-optimize-lora", "--only-optimize-lora needs --lora-rank"),
        ("--only-optimizer-lora", "Did you mean --only-optimize-lora"),
        ("--reward-checkpoint {base}", "is no reward model"),
        ("--reward-checkpoint {other}", "another tokenizer"),
    ],
)
def test_what_cannot_work_is_refused(flags, message, tmp_path):
    if "other" in flags:
        random_model("gpt2", vocab_size=120).save_pretrained(tmp_path / "base")
        run("reward", f"--pretrained-checkpoint {tmp_path}/base --save {tmp_path}/other")
    with pytest.raises(UserError, match=message):
        run("ppo", flags.format(base=saved("gpt2"), other=tmp_path / "other"))


def test_a_reward_model_with_as_many_tokens_but_other_ids_is_refused(tmp_path):
    for name in "actor", "other":
        random_model("gpt2", vocab_size=400).save_pretrained(tmp_path / name)
        write_gpt2(tmp_path / name)
    path = tmp_path / "other/vocab.json"
    ids = json.loads(path.read_text())
    path.write_text(json.dumps(ids | {"1": ids["2"], "2": ids["1"]}))
    pairs = [{"prompt": "1", "chosen": "2", "rejected": "3"}]
    flags = f"--data-path {write_jsonl(tmp_path / 'pairs.jsonl', pairs)} --split 1,0,0"
    flags += f" --train-iters 1 --pretrained-checkpoint {tmp_path}/other"
    run("reward", flags, f"--save {tmp_path}/reward")
    flags += f" --reward-checkpoint {tmp_path}/reward"
    assert metrics(run("ppo", flags), "ratio") == [1]
    with pytest.raises(UserError, match="another tokenizer"):
        run("ppo", flags, f"--pretrained-checkpoint {tmp_path}/actor")


def rlhf(folder, *words):
    flags = f"--save {folder} --metrics-file {folder}/log.jsonl --max-answer-seq-len 4"
    main(["rlhf", *command("rlhf", flags), *words])


def logged(folder):
    paths = {step: folder / f"log-{step}.jsonl" for step in ("sft", "reward", "ppo")}
    rows = {step: path.read_text().splitlines() for step, path in paths.items() if path.exists()}
    return {step: [json.loads(row)["loss"] for row in each] for step, each in rows.items()}


def test_rlhf_resumes_where_it_stopped(tmp_path):
    rlhf(tmp_path / "whole")
    rlhf(tmp_path / "parts", "--reward-flags", "--exit-interval 2")
    assert {step: len(rows) for step, rows in logged(tmp_path / "parts").items()} == {
        "sft": 3,
        "reward": 2,
    }
    rlhf(tmp_path / "parts")
    assert logged(tmp_path / "parts") == logged(tmp_path / "whole")
    with pytest.raises(SystemExit, match="sft has iterations left, but PPO has already started"):
        rlhf(tmp_path / "parts", "--sft-flags", "--train-iters 4 --override-lr-scheduler")
    last = json.loads((tmp_path / "whole/log-ppo.jsonl").read_text().splitlines()[-1])
    assert last["kl"] and last["reward"] and 0 < last["generation_seconds"] < last["seconds"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ppo-epoch 2", "in --ppo-flags: there is no flag"),
        ("--lora-rank 2 --lora-targets x", "in the step ppo: --lora-targets x"),
        ("--data-path nowhere.jsonl", "in the step ppo: nowhere.jsonl is not a file"),
        ("--micro-batch-size 16777216 --global-batch-size 16777216", "in the step ppo: .*memory"),
    ],
)
def test_rlhf_checks_the_last_step_before_the_first_starts(flags, message, tmp_path):
    with pytest.raises(SystemExit, match=message):
        rlhf(tmp_path / "run", "--ppo-flags", flags)
    assert not (tmp_path / "run").exists()


def test_rlhf_stops_at_the_first_failure(tmp_path):
    with pytest.raises(SystemExit, match=r"in the step reward: .*/dev/null"):
        rlhf(tmp_path, "--reward-flags", "--metrics-file /dev/null/log")
    assert list(logged(tmp_path)) == ["sft"]


def test_rlhf_names_once_a_flag_that_the_own_flags_of_every_step_replace(tmp_path, capsys):
    own = "--lr 1e-3 --weight-decay 0.1 --clip-grad 2"
    steps = "--sft-flags", own, "--reward-flags", own, "--ppo-flags", "--lr 1e-4 --clip-grad 2"
    common = "--lr 0.5 --weight-decay 0 --clip-grad 2 --log-level info"
    rlhf(tmp_path, *common.split(), *steps)
    assert re.findall(r"has its own: (.*)\. Put", "".join(capsys.readouterr())) == ["--lr"]


def test_rlhf_names_idle_flags_from_both_places():
    common, own = "--no-gradient-accumulation-fusion", "--no-persist-layer-norm"
    sft, *_ = rlhf_steps(["--save", "run", common, f"--sft-flags={own}"]).values()
    assert sft["without_effect"] == (common, own)


def samples_flags(words):
    parser = posttrain_parser(KINDS[words[0]])
    parser.add_config(SamplesConfig)
    return parser.given(words[1:])


@pytest.mark.parametrize(
    ("recipe", "count"),
    [("examples/rlhf/run.sh", 4), ("docs/post-training.md", 9), ("docs/grpo.md", 1)],
)
def test_every_command_of_a_recipe_parses(recipe, count, tmp_path):
    (tmp_path / "python").write_text("#!/bin/sh\n")
    (tmp_path / "megatron").write_text('#!/bin/sh\nprintf "%s\\t" "$@" >&2; echo >&2\n')
    for stand_in in tmp_path.iterdir():
        stand_in.chmod(0o755)
    environ = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    path = harness.ROOT / recipe
    blocks = re.findall(r"```sh\n(.*?)```", path.read_text(), re.S)
    words = ["sh", "-c", "".join(blocks)] if blocks else [path]
    done = subprocess.run(words, env=environ, capture_output=True, text=True)
    readers = {name: posttrain_parser(kind).given for name, kind in KINDS.items()} | {
        "rlhf": rlhf_steps,
        "samples": samples_flags,
        "convert": lambda flags: parse_flags("convert", ConvertConfig, flags),
        "generate": model_parser("generate", GenerateConfig).given,
    }
    commands = [line.split("\t")[:-1] for line in done.stderr.splitlines()]
    assert len(commands) == count and all(readers[name](flags) for name, *flags in commands)


@pytest.mark.gpu
@pytest.mark.parametrize("step", ["sft", "reward", "dpo", "ppo"])
def test_a_gpu_follows_a_cpu(step):
    flags = f"{LORA} --train-iters 1"
    on_gpu, on_cpu = run(step, flags, "--device cuda"), run(step, flags)
    assert on_gpu.losses == pytest.approx(on_cpu.losses, rel=1e-4, abs=1e-5)
    assert on_gpu.norms == pytest.approx(on_cpu.norms, rel=1e-3)
