"""How often the host waits for the GPU, in post-training and under offload."""

import json

import pytest

from megatron import cli
from megatron.model.compaction import Compaction
from megatron.optim import offload
from megatron.posttrain import rl, rollout
from megatron.training.loop import Trainer
from tests.null_gpu.harness import (
    NO_DROPOUT,
    assert_sound,
    forked,
    layout,
    mark,
    on_ranks,
    races,
    recording,
    rig,
    run,
)


def offloaded_step(job, world):
    offload._CHUNK = 20_000
    iterations = Trainer(job, world).iterations()
    next(iterations)
    with recording() as log:
        next(iterations)
    return log


@pytest.mark.parametrize("precision", ["--bf16", "--tf32"])
def test_an_offloaded_update_waits_only_for_gradients_that_it_asked_for_a_chunk_ago(precision):
    (log,) = on_ranks(offloaded_step, precision, "--optimizer-cpu-offload --cuda-graph-impl none")
    first, *others = log.syncs
    assert first.name == "stream" and {call.name for call in others} == {"event"}
    after = log[log.index(first) + 1 :]
    order = "".join(
        {"device to pinned": "D", "event": "w", "pinned to device": "U"}[call.name]
        for call in after
        if call.kind in ("copy", "sync")
    )
    assert len(others) > 10 and order == "D" + "DwU" * (len(others) - 1) + "wU"
    assert not races(log)


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    """A model and a reward model, made on the CPU, and pairs of answers."""
    folder = tmp_path_factory.mktemp("models")
    records = ({"prompt": f"{n} 1", "chosen": "2 3 4", "rejected": "5"} for n in range(40))
    (folder / "pairs.jsonl").write_text("\n".join(map(json.dumps, records)))
    first = f"--device cpu --mock-data --train-iters 1 --eval-iters 0 --save {folder}/base"
    cli.main(["pretrain", *rig(first, NO_DROPOUT)])
    common = f"""
        --pretrained-checkpoint {folder}/base --data-path {folder}/pairs.jsonl --train-iters 2
        --micro-batch-size 2 --global-batch-size 8 --eval-iters 0 --log-level error
    """.split()
    cli.main(["reward", *common, "--device", "cpu", "--save", f"{folder}/reward"])
    return [*common, "--bf16"], f"{folder}/reward"


def pageable_copies(log):
    return [call for call in log.of("copy") if call.name == "pageable to device"]


@pytest.mark.parametrize("command", ["sft", "reward", "dpo"])
def test_a_step_of_four_micro_batches_waits_once(command, flags):
    (log,) = run(command, *flags[0])
    assert len(log.step(2).syncs) == 1 and not pageable_copies(log.step(2))


def test_fp8_adds_no_wait_to_an_adapted_model_and_its_reference(flags):
    (log,) = run("dpo", *flags[0], "--fp8-format", "hybrid", "--lora-rank", "2")
    assert_sound([log])
    assert len(log.step(2).syncs) == 1


@pytest.mark.parametrize(("command", "form"), [("sft", "p2p"), ("reward", "a2a"), ("dpo", "a2a")])
def test_context_parallelism_adds_no_wait(command, form, flags):
    logs = run(command, *flags[0], *layout(cp=2).split(), "--cp-comm-type", form)
    assert_sound(logs)
    for log in logs:
        assert len(log.step(2).syncs) == 1 and not pageable_copies(log.step(2))


def test_a_context_rank_may_have_no_target(flags, tmp_path):
    record = {"prompt": "1 " * 13, "chosen": "2", "rejected": "5"}
    (tmp_path / "pairs.jsonl").write_text("\n".join([json.dumps(record)] * 40))
    spread = *layout(tp=2, cp=2).split(), "--data-path", tmp_path / "pairs.jsonl"
    assert_sound(run("dpo", *flags[0], *spread))


def second_round_without_its_rollouts(words):
    judged = rl.RlAlgorithm._judged
    rl.RlAlgorithm._judged = lambda *a, **k: (judged(*a, **k), mark("answered"))[0]
    with recording() as log:
        cli.main(words)
    return log.between("answered", "end 2")


def test_after_its_rollouts_ppo_waits_once_for_each_update_of_a_model(flags):
    words = "ppo", *flags[0], "--reward-checkpoint", flags[1], "--ppo-epochs", "2"
    rest = forked(second_round_without_its_rollouts, words)
    assert len(rest.syncs) == 2 * 2 and not pageable_copies(rest)


def second_compacted_round(words):
    # Prompts read from this device are one token long, so compacting them spares nothing.
    rollout._MOST_KEPT, sum_copies = 1, Compaction.sum_copies
    Compaction.sum_copies = lambda *a: (mark("compacted"), sum_copies(*a))[1]
    with recording() as log:
        rest = second_round_without_its_rollouts(words)
    return rest, log.between("answered", "compacted")


def test_compacted_micro_batches_add_no_wait(flags):
    words = "grpo", *flags[0], "--reward-checkpoint", flags[1], "--num-generations", "2"
    rest, until_the_loss = forked(second_compacted_round, words)
    assert until_the_loss.launches and not until_the_loss.syncs
    assert len(rest.syncs) == 1 and not pageable_copies(rest)
