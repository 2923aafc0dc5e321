"""GRPO on every layout, resumed, and refused. test_grpo_against_trl.py checks its maths."""

import statistics

import pytest
import torch

from megatron import UserError
from megatron.posttrain import group_losses
from tests.harness import assert_same_tensors, layout
from tests.hf.models import saved
from tests.posttrain import rig
from tests.posttrain.groups import flags, functions, metrics, rows, run, run_once, terse_model
from tests.posttrain.test_compaction import BY_BATCH
from tests.posttrain.test_experts import BALANCED, EP, ETP1, slow
from tests.posttrain.test_supervised import LORA

REUSED = "--num-iterations 2 --beta 0.3 --temperature 0.8 --epsilon 0.02 --epsilon-high 0.03"
BY_ANSWER = "--loss-type grpo --importance-sampling-level sequence --mask-truncated-completions"
#: Each replica has half of one group.
ONE_GROUP = "--num-generations 8 --scale-rewards batch --loss-type dr_grpo"
ADAPTERS = f"{LORA} --only-optimize-lora --beta 0.3"
MIXTURE = f"{BALANCED} --beta 0.3 --pretrained-checkpoint {{mixture}}"
COMPACTED_MIXTURE = f"{MIXTURE} {BY_BATCH} --global-batch-size 8"


@pytest.mark.parametrize(
    ("maths", "spread"),
    [
        (REUSED, f"{layout(2, 1, 2)} --zero-stage 2 --per-device-generation-batch-size 3"),
        (ONE_GROUP, f"{layout(dp=2)} --zero-stage 3 --micro-batch-size 1"),
        slow(ONE_GROUP, f"{layout(dp=4)} --zero-stage 0"),
        slow(
            f"{REUSED} {BY_ANSWER}", f"{layout(1, 2, 2)} --zero-stage 1 --offload-reference-model"
        ),
        slow(ADAPTERS, f"{layout(2, 1, 2)} --zero-stage 3"),
        slow("--generation-batches 3 --num-generations 6", f"{layout(1, 2, 2)}"),
        slow("--reward-checkpoint {scorer}", f"{layout(2, 2)} --pipeline-schedule zb-v"),
        slow(MIXTURE, f"{layout(dp=2)} {EP} --zero-stage 3"),
        slow(MIXTURE, f"{layout(tp=2)} {ETP1} {EP}"),
        slow(COMPACTED_MIXTURE, f"{layout(2, 1, 2)} {ETP1} {EP} --micro-batch-size 4"),
    ],
    ids=range(10),
)
def test_any_layout_matches_one_process(maths, spread):
    scorer = rig.reward_model() if "scorer" in maths else None
    maths = maths.format(mixture=terse_model("deepseek_v3"), scorer=scorer)
    found, expected = run(maths, spread), run_once(maths)
    assert_same_tensors(found.first_gradients, expected.first_gradients, rtol=1e-3, atol=1e-5)
    assert found.losses == pytest.approx(expected.losses, rel=1e-3, abs=1e-5)
    assert found.norms == pytest.approx(expected.norms, rel=1e-3) and min(found.norms) > 0
    for ours, theirs in zip(
        found.iterations + found.evaluations,
        expected.iterations + expected.evaluations,
        strict=True,
    ):
        same = theirs.metrics | {"generation_seconds": ours.metrics["generation_seconds"]}
        assert ours.metrics == pytest.approx(same, rel=1e-3, abs=1e-4)


def test_it_resumes_exactly_and_on_any_layout(tmp_path):
    maths, folder, log = f"{REUSED} --train-iters 4", tmp_path / "run", tmp_path / "answers.jsonl"
    whole = run(maths, f"--answers-file {tmp_path}/whole.jsonl")
    saving = f"--save {folder} --load {folder} --answers-file {log}"
    first = run(maths, saving, "--exit-interval 2")
    spread = run(maths, f"--load {folder} {layout(dp=2)} --zero-stage 3")
    with pytest.raises(UserError, match="--num-generations is 2, but the checkpoint read"):
        run(maths, f"--load {folder} --num-generations 2")
    run(maths, f"--load {folder} --answers-file {log}")  # as a job that is killed before it saves
    rest = run(maths, saving)
    assert first.losses + rest.losses == whole.losses
    assert_same_tensors(rest.final, whole.final, rtol=0, atol=0)
    assert spread.losses == pytest.approx(rest.losses, rel=1e-3, abs=1e-5)
    assert rows(log) == rows(tmp_path / "whole.jsonl")


def test_an_epoch_gives_each_prompt_one_group(tmp_path):
    data = rig.write_jsonl(tmp_path / "a.jsonl", [{"prompt": str(n)} for n in range(6)])
    own = f"--data-path {data} --split 1,0,0 --num-generations 4 {functions('low_ids')}"
    words = rig.command("grpo", flags(own))
    del words[words.index("--train-iters") : words.index("--train-iters") + 2]
    rig.main(["grpo", *words, "--epochs", "2", "--answers-file", str(tmp_path / "log")])
    prompts = [row["prompt"] for row in rows(tmp_path / "log")]
    assert prompts == [each for each in prompts[::4] for _ in range(4)]
    assert sorted(prompts[:24:4]) == sorted(prompts[24::4]) == list("012345")


def test_the_reward_rises():
    size = "--train-iters 12 --global-batch-size 64 --micro-batch-size 64 --num-generations 8"
    found = run(size, functions("low_ids"), "--lr 3e-3 --max-answer-seq-len 2")
    assert statistics.fmean(metrics(found, "reward")[-3:]) > metrics(found, "reward")[0] + 0.3


@pytest.mark.parametrize(
    ("maths", "models"), [("", 1), ("--beta 0.1", 2), (f"{LORA} --beta 0.1", 2), (ADAPTERS, 1)]
)
def test_there_is_a_reference_model_only_where_one_is_needed(maths, models):
    assert rig.on_ranks(lambda t: len(t.algorithm.engines), "grpo", flags(maths)) == [models]


def test_the_actor_without_its_adapters_is_the_reference(monkeypatch):
    shared = run_once(ADAPTERS)
    monkeypatch.setattr(rig.KINDS["grpo"], "has_reference_model", True)
    apart = run(ADAPTERS)
    assert metrics(shared, "kl")[0] == 0 and metrics(shared, "kl")[-1] > 1e-3
    assert metrics(shared, "kl") == pytest.approx(metrics(apart, "kl"), rel=1e-4)


def test_a_round_with_nothing_to_learn_from_has_no_gradient():
    equal = run(functions("constant"))
    assert equal.norms == [0, 0, 0] and metrics(equal, "groups_without_spread") == [1, 1, 1]
    cut = f"--pretrained-checkpoint {saved('gpt2')} --max-answer-seq-len 1 --train-iters 1"
    masked = run(cut, "--mask-truncated-completions --beta 0.1")
    assert (metrics(masked, "truncated"), masked.norms, masked.losses) == ([1], [0], [0])


@pytest.mark.parametrize("seed", range(5))
def test_advantages_ignore_unjudged_answers_and_the_scale_of_rewards(seed):
    chance = torch.Generator().manual_seed(seed)
    rewards = torch.randn(20, 4, generator=chance, dtype=torch.float64)
    is_judged = torch.rand(20, 4, generator=chance) > 0.4
    found, has_spread = group_losses.advantages(1e6 * rewards + 3, is_judged, "group")
    assert has_spread.tolist() == (is_judged.sum(1) > 1).tolist()
    for ours, row, counts in zip(found, rewards, is_judged, strict=True):
        expected, own = torch.zeros_like(row), row[counts]
        expected[counts] = (own - own.mean()) / own.std() if len(own) > 1 else 0
        assert_same_tensors(ours, expected)


@pytest.mark.parametrize(
    ("own", "message"),
    [
        ("--loss-type BNPO", "bnpo divides by each micro-batch's tokens.*Use dapo"),
        ("--num-generations 3", "batches of 8 answers hold no whole groups"),
        ("--num-generations 1", "must be at least 2"),
        ("--top-k 1", "would all be the same"),
        ("--reward-weights 1", "one for each of these, in this order: low_ids, near_target"),
        ("--reward-weights 1 nan", "must be finite"),
        ("--reward-timeout 3000", "--distributed-timeout-minutes 100 or more"),
        ("--hidden-dropout 0.1", "would change without an update"),
        (f"{layout(cp=2)}", "--context-parallel-size cannot share"),
    ],
)
def test_what_cannot_work_is_refused(own, message):
    with pytest.raises(UserError, match=message):
        run(own)


def test_flags_without_effect_are_named():
    idle = "--epsilon 0.1 --offload-reference-model --logged-answers 2"
    (notice,) = rig.request_for("grpo", flags(idle)).notices
    assert set(idle.split()) & set(notice.split()) == {w for w in idle.split() if w[0] == "-"}


@pytest.mark.gpu
def test_a_gpu_follows_a_cpu():
    on_gpu, on_cpu = run(REUSED, "--train-iters 1 --device cuda"), run(REUSED, "--train-iters 1")
    assert on_gpu.losses == pytest.approx(on_cpu.losses, rel=1e-3, abs=1e-5)
    assert on_gpu.norms == pytest.approx(on_cpu.norms, rel=1e-3)
