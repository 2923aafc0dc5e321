"""What the commands say when the machine, or a checkpoint, lets them down."""

import multiprocessing
import os
import re
import resource
import signal
import sys

import pytest
import torch

from megatron import UserError
from megatron.cli import main
from megatron.planner import cluster
from megatron.posttrain import entry
from megatron.posttrain.supervised import Reward
from megatron.training.job import prepare
from tests.hf.models import random_model, saved
from tests.posttrain.rig import command, on_ranks, request_for, run, write_jsonl


def refusal(step, *flags):
    """Python prints a text that it exits with, and gives the status 1."""
    with pytest.raises(SystemExit) as caught:
        main([step, *command(step, *flags)])
    return caught.value.code


def peak_bytes(trainer):
    trainer.run()
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


@pytest.mark.skipif(sys.platform != "linux", reason="counts in KiB")
def test_ten_times_the_data_takes_no_more_resident_memory(tmp_path):
    record, peaks = {"prompt": "1 " * 250, "chosen": "2", "rejected": "3"}, []
    flags = f"--pretrained-checkpoint {saved('bloom')} --seq-length 256 --train-iters 1"
    flags += " --global-batch-size 1 --micro-batch-size 1 --eval-iters 0"
    flags += " --nproc 1 --max-restarts 1"  # a new process, with a peak of its own
    for count in 1_000, 10_000:
        path = write_jsonl(tmp_path / f"{count}.jsonl", [record] * count)
        peaks += on_ranks(peak_bytes, "reward", flags, f"--data-path {path}")
    more_tokens = 9_000 * 2 * 252
    assert peaks[1] - peaks[0] < 2 * more_tokens  # holding them would take four bytes each


class Doomed(Reward):
    def open_data(self, *arguments):
        if multiprocessing.current_process().name == "rank 1":
            os.kill(os.getpid(), signal.SIGKILL)
        return super().open_data(*arguments)


def test_a_killed_rank_is_named_and_no_later_step_starts(tmp_path, monkeypatch):
    monkeypatch.setitem(entry.STEPS, "reward", Doomed())
    cause = "rank 1 was killed by SIGKILL.*memory"
    assert re.match(f"megatron: error: {cause}", refusal("reward", "--nproc 2"))
    found = refusal("rlhf", f"--save {tmp_path} --train-iters 1 --reward-flags '--nproc 2'")
    assert re.match(f"megatron: error: in the step reward: {cause}", found)
    assert (tmp_path / "sft").exists() and not (tmp_path / "ppo").exists()


def test_more_ranks_than_gpus_are_refused_before_any_rendezvous(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr("megatron.launch.rank.Rendezvous", lambda *_: pytest.fail("it would wait"))
    place = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "8"}
    for name, value in (place | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}).items():
        monkeypatch.setenv(name, value)
    found = refusal("sft", "--device cuda --micro-batch-size 1")
    assert "8 ranks on this machine need a GPU each under NCCL, but it has 2" in found


@pytest.mark.parametrize(
    ("step", "trained", "frozen"), [("sft", 1, 0), ("reward", 1, 0), ("dpo", 1, 1), ("ppo", 2, 2)]
)
def test_a_small_budget_is_refused_with_every_model_counted(step, trained, frozen, monkeypatch):
    """A weight takes 4 bytes, and with its gradient and Adam's moments 16."""
    state = random_model("gpt2").num_parameters() * (16 * trained + 4 * frozen)
    flags = "--train-iters 1 --micro-batch-size 1 --global-batch-size 1 --seq-length 4"
    words = command(step, flags)
    monkeypatch.setattr(cluster, "host_memory", lambda: 0.98 * state)
    assert re.search(r"needs at least .* which offers .*--skip-memory-check", refusal(step, flags))
    monkeypatch.setattr(cluster, "host_memory", lambda: 1.1 * state)
    main([step, *words])


def test_ppo_is_offered_a_layout_that_it_accepts(monkeypatch):
    """The two replicas would take 80 bytes a weight, and two halves of one take 40."""
    flags = "--nproc 2 --seq-length 4 --micro-batch-size 1 --global-batch-size 2"
    replicated = request_for("ppo", flags, "--zero-stage 0")
    budget = 60 * random_model("gpt2").num_parameters()
    monkeypatch.setattr(cluster, "host_memory", lambda: budget)
    with pytest.raises(UserError, match=r"needs at least .* These flags would need") as caught:
        prepare(replicated, recipe=entry.STEPS["ppo"])
    offered = re.search("`(.*)`", str(caught.value))[1]
    assert prepare(request_for("ppo", flags, offered), recipe=entry.STEPS["ppo"]).topology.size == 2


def test_a_missing_shard_is_named_and_nothing_starts_afresh(tmp_path):
    flags = f"--save {tmp_path} --load {tmp_path} --exit-interval 1"
    run("sft", flags)
    (shard,) = tmp_path.glob("iter_*/*.safetensors")
    shard.unlink()
    assert shard.name in refusal("sft", flags)
    assert not list(tmp_path.glob("iter_*/*.safetensors"))


def test_a_short_run_logs_its_loss_and_a_reward_model_does_not_generate(tmp_path, capsys):
    main(["reward", *command("reward", f"--train-iters 1 --log-interval 10 --save {tmp_path}")])
    assert "| loss: " in capsys.readouterr().out
    with pytest.raises(SystemExit, match="is a reward model"):
        main(["generate", "--load", str(tmp_path), "--prompt", "1"])
